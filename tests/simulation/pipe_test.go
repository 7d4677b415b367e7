package simulation

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// shape is how one direction of a pipe behaves.
type shape struct {
	buffer int
	// delay gives the time that the next write is on its way. It is called with no
	// lock held, by the writer.
	delay func(data []byte) time.Duration
	// limit shortens a read.
	limit func(n int) int
}

// end is one end of a stream socket. Unlike net.Pipe's, it has a buffer, delays,
// half-close and faults.
type end struct {
	changed *sync.Cond // guards both ends
	peer    *end
	shape   // of what this end writes

	arriving []segment
	held     int   // bytes in arriving
	err      error // of every call, once this end is closed or reset
	finished bool  // this end has said that it writes no more
	silent   bool  // what it writes is lost
	deadline [2]time.Time
}

// segment is one write. Without data, it is the end of the stream.
type segment struct {
	data []byte
	due  time.Time
}

const reading, writing = 0, 1

func newPipe(forward, back shape) (near, far *end) {
	changed := sync.NewCond(new(sync.Mutex))
	near, far = &end{changed: changed, shape: forward}, &end{changed: changed, shape: back}
	near.peer, far.peer = far, near
	return near, far
}

// wait returns at a change, or at the first of the times that is set.
func (e *end) wait(times ...time.Time) {
	for _, at := range times {
		if !at.IsZero() {
			defer time.AfterFunc(time.Until(at), func() { e.update(func() {}) }).Stop()
		}
	}
	e.changed.Wait()
}

func (e *end) update(change func()) {
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	change()
	e.changed.Broadcast()
}

func (e *end) failure(direction int) error {
	if at := e.deadline[direction]; e.err == nil && !at.IsZero() && !time.Now().Before(at) {
		return os.ErrDeadlineExceeded
	}
	return e.err
}

func (e *end) Read(p []byte) (n int, err error) {
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	for e.failure(reading) == nil && !e.readable() {
		var due time.Time
		if len(e.arriving) > 0 {
			due = e.arriving[0].due
		}
		e.wait(due, e.deadline[reading])
	}
	if err := e.failure(reading); err != nil {
		return 0, err
	} else if e.arriving[0].data == nil {
		return 0, io.EOF
	}
	if e.peer.limit != nil && len(p) > 1 {
		p = p[:e.peer.limit(len(p))]
	}
	for n < len(p) && e.readable() && e.arriving[0].data != nil {
		first := &e.arriving[0]
		copied := copy(p[n:], first.data)
		if n, first.data = n+copied, first.data[copied:]; len(first.data) == 0 {
			e.arriving = e.arriving[1:]
		}
	}
	if e.held >= e.peer.buffer {
		e.changed.Broadcast()
	}
	e.held -= n
	return n, nil
}

func (e *end) readable() bool { return len(e.arriving) > 0 && !time.Now().Before(e.arriving[0].due) }

func (e *end) Write(p []byte) (n int, err error) {
	var delay time.Duration
	if e.delay != nil {
		delay = e.delay(p)
	}
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	for n < len(p) {
		switch err := e.failure(writing); {
		case err != nil:
			return n, err
		case e.silent:
			return len(p), nil
		case e.finished || e.peer.err != nil:
			return n, syscall.EPIPE
		case e.peer.held >= e.buffer:
			e.wait(e.deadline[writing])
			continue
		}
		data := bytes.Clone(p[n:min(len(p), n+e.buffer)])
		e.send(data, delay)
		n += len(data)
	}
	return n, nil
}

func (e *end) send(data []byte, delay time.Duration) {
	if len(e.peer.arriving) == 0 { // otherwise the reader waits for an earlier one
		e.changed.Broadcast()
	}
	e.peer.arriving = append(e.peer.arriving, segment{data, time.Now().Add(delay)})
	e.peer.held += len(data)
}

func (e *end) CloseWrite() error {
	e.update(func() {
		if !e.finished && !e.silent {
			e.send(nil, 0)
		}
		e.finished = true
	})
	return nil
}

func (e *end) Close() error {
	_ = e.CloseWrite()
	e.update(func() { e.err = net.ErrClosed })
	return nil
}

// HungUp says whether either end has closed the connection, even with bytes unread.
func (e *end) HungUp() bool {
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	return e.err != nil || e.peer.err != nil
}

func (e *end) reset() {
	e.update(func() { e.err, e.peer.err = syscall.ECONNRESET, syscall.ECONNRESET })
}

func (e *end) silence() { e.update(func() { e.silent, e.peer.silent = true, true }) }

// strand resets this end only. What it has written still arrives, but late.
func (e *end) strand(late time.Duration) {
	e.update(func() {
		e.err, e.silent, e.peer.silent = syscall.ECONNRESET, true, true
		for i := range e.peer.arriving {
			e.peer.arriving[i].due = e.peer.arriving[i].due.Add(late)
		}
	})
}

func (e *end) SetDeadline(at time.Time) error {
	e.update(func() { e.deadline = [2]time.Time{at, at} })
	return nil
}

func (e *end) SetReadDeadline(at time.Time) error {
	e.update(func() { e.deadline[reading] = at })
	return nil
}

func (e *end) SetWriteDeadline(at time.Time) error {
	e.update(func() { e.deadline[writing] = at })
	return nil
}

var nowhere = &net.UnixAddr{Net: "pipe", Name: "pipe"}

func (e *end) LocalAddr() net.Addr  { return nowhere }
func (e *end) RemoteAddr() net.Addr { return nowhere }

// listener hands out the far ends of pipes.
type listener struct {
	mu      sync.Mutex // guards closed
	backlog chan net.Conn
	closed  bool
}

func newListener() *listener { return &listener{backlog: make(chan net.Conn, 1024)} }

func (l *listener) dial(forward, back shape) (*end, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, syscall.ECONNREFUSED
	}
	near, far := newPipe(forward, back)
	l.backlog <- far
	return near, nil
}

func (l *listener) Accept() (net.Conn, error) {
	if conn, open := <-l.backlog; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.closed = true
		close(l.backlog)
		for conn := range l.backlog {
			_ = conn.Close()
		}
	}
	return nil
}

func (l *listener) Addr() net.Addr { return nowhere }
