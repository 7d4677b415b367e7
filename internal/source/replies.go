package source

import (
	"io"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
)

// replies gives the source QEMU its return path, and reports what QEMU has learnt by it.
type replies struct {
	note host.Note

	mu       sync.Mutex // held while QEMU is given a reply; guards the fields below
	qemu     io.Writer  // nil if the proxy has opened the return path, and after the end
	readable bool
	path     watch.ReturnPath
	// entry is the PING whose answer takes QEMU into postcopy for good, or 0 if it needs none.
	entry *uint32
}

func (r *replies) open(qemu io.Writer, setup handover.Setup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if setup.ReturnPath {
		r.qemu, r.readable = qemu, !setup.Unreadable
	}
}

// Write never fails: if QEMU has gone, the reading side says so.
func (r *replies) Write(data []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.qemu == nil {
		return len(data), nil
	}
	if _, err := r.qemu.Write(data); err == nil && r.readable {
		_, _ = r.path.Write(data)
		r.report()
	}
	return len(data), nil
}

// awaitPostcopy is for a QEMU that cannot be asked. It has got past sending its package.
func (r *replies) awaitPostcopy(entry uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.entry = &entry
	r.report()
}

func (r *replies) report() {
	if r.entry != nil && (*r.entry == 0 || r.path.Answered(*r.entry)) {
		r.entry = nil
		r.note(handover.PostcopyEntered)
	}
	if _, loaded := r.path.Result(); loaded {
		r.note(handover.LoadAcknowledged)
	}
}

// end returns once QEMU is given no more, so that what it has been told is final.
func (r *replies) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.qemu = nil
}

// replySink takes what the destination QEMU sends back on one channel.
type replySink struct{ qemu io.Writer }

func (s replySink) Bytes(p []byte) error {
	_, _ = s.qemu.Write(p) // if QEMU has gone, the reading side says so
	return nil
}

func (replySink) EOF() error { return nil }
