package tcp

import (
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
)

const (
	// What is read ahead of its use gets copied, so little is: enough for a header
	// and a table, or for a run of small writes.
	peekSize   = 512
	bufferSize = 64 << 10
	// From this size on, a read is worth a system call of its own.
	directSize = 16 << 10
)

// reader takes bytes off the socket, with no copy where it can.
type reader struct {
	stream   net.Conn
	raw      syscall.RawConn // nil under TLS
	domain   *fabric.SoftDomain
	counters *fabric.Counters
	received atomic.Uint64
	storing  time.Duration

	buffer   []byte
	buffered []byte // the unread part of buffer

	// The write being placed. It is kept here, and readSocket is made once, so
	// that placing allocates nothing.
	key        uint32
	addr       uint64
	left       int
	err        error
	readSocket func(fd uintptr) bool

	mu     sync.Mutex // held during each store, and guards fenced
	fenced bool
}

func (r *reader) init(stream net.Conn, domain *fabric.SoftDomain, counters *fabric.Counters) {
	r.stream, r.domain, r.counters = stream, domain, counters
	r.buffer = make([]byte, peekSize)
	if socket, ok := stream.(syscall.Conn); ok {
		r.raw, _ = socket.SyscallConn()
	}
	r.readSocket = func(fd uintptr) bool {
		r.err = r.store(func(mem []byte, _ fabric.Access) (int, error) { return r.readInto(int(fd), mem) })
		return !errors.Is(r.err, unix.EAGAIN)
	}
}

func (r *reader) count(n int) {
	r.received.Add(uint64(n))
	r.counters.Received.Add(uint64(n))
}

func (r *reader) fill(size int) error {
	r.buffer = slices.Grow(r.buffer[:0], size)[:size]
	n, err := io.ReadAtLeast(r.stream, r.buffer, 1)
	r.buffered = r.buffer[:n]
	r.count(n)
	return err
}

// read returns the next n bytes in dst's storage.
func (r *reader) read(dst []byte, n int) ([]byte, error) {
	dst = slices.Grow(dst[:0], n)[:n]
	for rest := dst; len(rest) > 0; {
		var got int
		var err error
		switch {
		case len(r.buffered) > 0:
			got = copy(rest, r.buffered)
			r.buffered = r.buffered[got:]
		case len(rest) < peekSize:
			err = r.fill(peekSize)
		default:
			got, err = io.ReadAtLeast(r.stream, rest, 1)
			r.count(got)
		}
		if rest = rest[got:]; err != nil {
			return nil, err
		}
	}
	return dst, nil
}

// place reads the data of one write into registered memory.
func (r *reader) place(key uint32, addr uint64, length int) error {
	r.key, r.addr, r.left = key, addr, length
	err := r.store(populate)
	for err == nil && r.left > 0 {
		switch {
		case len(r.buffered) > 0:
			err = r.store(r.copyInto)
		case r.raw == nil || r.left < directSize:
			err = r.fill(bufferSize)
		default:
			if err = r.raw.Read(r.readSocket); err == nil {
				err = r.err
			}
		}
	}
	return err
}

// store lets fill put bytes at the start of what is left of the current write.
func (r *reader) store(fill func(mem []byte, access fabric.Access) (int, error)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.fenced {
		return fabric.ErrAborted
	}
	return r.domain.Store(r.key, r.addr, r.left, func(mem []byte, access fabric.Access) error {
		began := time.Now()
		n, err := fill(mem, access)
		r.storing += time.Since(began)
		r.addr, r.left = r.addr+uint64(n), r.left-n
		return err
	})
}

func (r *reader) copyInto(mem []byte, _ fabric.Access) (n int, err error) {
	err = fault.Guard(func() error {
		n = copy(mem, r.buffered)
		return nil
	})
	r.buffered = r.buffered[n:]
	return n, err
}

func (r *reader) readInto(fd int, mem []byte) (int, error) {
	n, err := unix.Read(fd, mem)
	switch {
	case errors.Is(err, unix.EINTR):
		return 0, nil
	case errors.Is(err, unix.EFAULT):
		return 0, fault.ErrBackingFile
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.ErrUnexpectedEOF
	}
	r.count(n)
	return n, nil
}

// populate maps a range in few steps, which beats a fault for each page.
func populate(mem []byte, access fabric.Access) (int, error) {
	const faultAround = 64 << 10
	if access == fabric.Pinned {
		// The pages exist. A load maps its neighbours as well, and writable too.
		return 0, fault.Guard(func() error {
			for at := 0; at < len(mem); at += faultAround {
				runtime.KeepAlive(mem[at])
			}
			return nil
		})
	}
	if len(mem) >= directSize {
		_ = unix.Madvise(mem, unix.MADV_POPULATE_WRITE)
	}
	return 0, nil
}

func (r *reader) fence() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fenced = true
}
