package source

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// progress is what is known of how far the migration has come.
type progress struct {
	tracker *report.Tracker
	passes  atomic.Int64

	replying     sync.Mutex // held while QEMU is given a reply; guards the next two
	replies      watch.ReturnPath
	repliesEnded bool

	mu sync.Mutex // guards the fields below
	standing
	tail watch.Tail
	// When the last two passes began, and how much had been sent by the last.
	passBegan [2]time.Time
	passBytes uint64
}

// standing is a snapshot of progress.
type standing struct {
	// What the stream has shown.
	returnPath  bool // the source QEMU reads replies
	mute        bool // but the proxy cannot
	mayPostcopy bool
	stopped     bool
	dirtyRate   uint64
	runState    string
	whole       bool

	qemu qmp.Progress // zero without QMP

	committed bool // the destination may have been given the whole guest
	ramEnded  bool // and that was seen, not just assumed of an opaque stream
	told      bool // the source QEMU has been told that the destination has loaded
	finishing bool // the destination may have been told to run the guest
}

// postcopy says whether the destination is known to have the guest.
func (s standing) postcopy() bool {
	// The run state comes with the devices, and those come before the guest moves.
	return s.qemu.Postcopy || s.qemu.Pass == 0 && s.mayPostcopy && s.runState != ""
}

func (s standing) paused() bool {
	if s.runState != "" {
		return s.runState != "running" && s.runState != "suspended"
	}
	return s.qemu.Paused
}

func (p *progress) now() standing {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.standing
}

func (p *progress) update(change func(*standing)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.standing)
}

func (p *progress) noteFacts(facts stream.Facts) {
	p.update(func(s *standing) {
		s.returnPath, s.stopped = s.returnPath || facts.ReturnPath, facts.Stopped
		s.mayPostcopy = s.mayPostcopy || facts.Postcopy
	})
}

func (p *progress) noteSeal(commit bool, relay string) {
	p.update(func(s *standing) {
		s.committed, s.ramEnded = s.committed || commit, s.ramEnded || commit && relay == ""
	})
}

func (p *progress) pass() int { return int(p.passes.Load()) }

// notePass also estimates the dirty rate: a pass sends what the guest wrote
// during the one before.
func (p *progress) notePass(pass int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pass <= p.pass() {
		return
	}
	p.passes.Store(int64(pass))
	sent := p.tracker.Direct.Load() + p.tracker.Relayed.Load()
	if took := p.passBegan[1].Sub(p.passBegan[0]); pass > 2 && took > 0 {
		p.dirtyRate = uint64(float64(sent-p.passBytes) / took.Seconds())
	}
	p.passBegan, p.passBytes = [2]time.Time{p.passBegan[1], time.Now()}, sent
}

// Write watches the part of the main channel that cannot be parsed.
func (p *progress) Write(data []byte) (int, error) {
	p.update(func(s *standing) {
		if !s.mute {
			_, _ = p.tail.Write(data)
			s.runState, s.whole = p.tail.RunState(), p.tail.Whole()
		}
	})
	return len(data), nil
}

// passReply gives the source QEMU the next bytes of the return path, unless that
// was opened by the proxy.
func (p *progress) passReply(qemu io.Writer, data []byte) {
	p.replying.Lock()
	defer p.replying.Unlock()
	s := p.now()
	if !s.returnPath || p.repliesEnded {
		return
	}
	if _, err := qemu.Write(data); err == nil && !s.mute {
		_, _ = p.replies.Write(data)
		p.update(func(s *standing) { _, s.told = p.replies.Result() })
	}
}

// endReplies makes told final.
func (p *progress) endReplies() {
	p.replying.Lock()
	defer p.replying.Unlock()
	p.repliesEnded = true
}

// notice returns what the peer is to know. stopped is what QEMU or libvirt says.
func (p *progress) notice(stopped bool) rdmaproto.Progress {
	s := p.now()
	n := rdmaproto.Progress{Pass: p.pass(), DirtyRate: s.dirtyRate, Paused: s.paused(), Postcopy: s.postcopy()}
	if s.qemu.Pass > 0 {
		n.Pass, n.DirtyRate = s.qemu.Pass, s.qemu.DirtyRate
	}
	n.Switchover = (stopped || s.stopped || s.qemu.Switchover) && !s.mayPostcopy && !n.Postcopy
	return n
}
