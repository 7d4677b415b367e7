package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const (
	heartbeat = 500 * time.Millisecond
	// Silence is counted in beats, not by the clock, so that a proxy that was
	// itself frozen does not blame the link.
	silentBeats = 8
)

// ErrBroken marks an error of the connection, which a new one may cure.
var ErrBroken = errors.New("link broken")

func broken(cause error) error {
	return fmt.Errorf("%w: %w", ErrBroken, cause)
}

// run is a lane's time on one connection.
type run struct {
	*Lane
	conn   fabric.Conn
	domain int

	// heard counts the frames that have opened. Nothing else is a sign of life, since anybody on the path could send that.
	heard atomic.Uint64
	// applying is true while a frame is being applied. Missed heartbeats do not count then.
	applying atomic.Bool
	// receiving is closed when the sink is no longer called, and failure is its error then.
	receiving chan struct{}
	failure   error

	// Guarded by the lane's lock.
	over     bool   // its acknowledgements count no more
	sent     uint64 // the last batch posted
	received uint64 // the last batch applied from this connection
	ackDue   bool
	busy     uint8 // this and capped are as in [rdmaproto.Frame]
	capped   bool
}

// Run uses conn, whose writes go to the peer's numbered domain or else 0, until it breaks
// or ctx ends. It then closes conn. One Run at a time may be under way.
//
// A sink may be blocked until the lane has sent something, as when QEMU waits for a page that
// it has asked for. So Run does not wait for the sink: the next one sends at once, and
// receives when the sink has returned. [Lane.Finish] waits for it after the last.
func (l *Lane) Run(ctx context.Context, conn fabric.Conn, domain int) error {
	r := &run{Lane: l, conn: conn, domain: domain, sent: l.Acked(), ackDue: true, receiving: make(chan struct{})}
	previous := l.latest
	l.latest = r
	l.state.Update(func() {
		for _, b := range l.queue {
			b.replayed = true
		}
	})
	if l.Link != nil {
		l.Link.conns.Store(l, conn)
	}
	r.applying.Store(true)
	ctx, stop := context.WithCancelCause(ctx)
	node := numa.Anywhere
	if card, ok := conn.(fabric.Card); ok {
		node = card.Node()
	}
	var sending sync.WaitGroup
	sending.Go(func() {
		node.Enter()
		stop(newSender(r).loop(ctx))
	})
	left := make(chan struct{})
	go func() {
		defer close(r.receiving)
		node.Enter()
		err := previous.awaitSink()
		if err == nil {
			err = newReceiver(r).loop(ctx)
		}
		if !errors.Is(err, ErrBroken) { // the sink has lost bytes, so a broken link must not hide that
			r.failure = err
		}
		stop(err)
		<-left
		conn.Close()
	}()
	stop(r.watch(ctx))
	l.state.Update(func() { r.over = true })
	conn.Abort()
	sending.Wait()
	close(left)
	if r.applying.Load() {
		return context.Cause(ctx)
	}
	return cmp.Or(r.awaitSink(), context.Cause(ctx))
}

// Heard says whether the peer has sent anything on the connection of the last Run.
func (l *Lane) Heard() bool { return l.latest.heard.Load() > 0 }

// Finish returns once the sink is no longer called, with its error if it has had one.
func (l *Lane) Finish() error { return l.latest.awaitSink() }

func (r *run) awaitSink() error {
	if r == nil {
		return nil
	}
	<-r.receiving
	return r.failure
}

// watch sends heartbeats, and returns when the peer's have stopped.
func (r *run) watch(ctx context.Context) error {
	var heard uint64
	for silent := 0; silent < silentBeats; silent++ {
		if err := notify.Tick(ctx, heartbeat); err != nil {
			return err
		}
		r.state.Update(func() { r.ackDue = true })
		if now := r.heard.Load(); now != heard || r.applying.Load() {
			heard, silent = now, -1
		}
	}
	return broken(fmt.Errorf("nothing heard from the peer for %v", silentBeats*heartbeat))
}
