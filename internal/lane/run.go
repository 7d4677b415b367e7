package lane

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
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
	if errors.Is(cause, fault.ErrBackingFile) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrBroken, cause)
}

// run is a lane's time on one connection.
type run struct {
	*Lane
	conn   fabric.Conn
	domain int

	applying atomic.Bool // the sink has the floor, so nothing is being heard

	// Guarded by the lane's lock.
	sent     uint64 // the last batch posted
	received uint64 // the last batch applied from this connection
	ackDue   bool
	busy     uint8 // see [rdmaproto.Frame]
}

// Run uses conn, whose writes go to the peer's numbered domain, until it breaks
// or ctx ends. It then closes conn. One Run at a time may be under way.
func (l *Lane) Run(ctx context.Context, conn fabric.Conn, domain int) error {
	r := &run{Lane: l, conn: conn, domain: domain, sent: l.Acked(), ackDue: true}
	ctx, stop := context.WithCancelCause(ctx)
	var workers sync.WaitGroup
	node := numa.Anywhere
	if located, ok := conn.(fabric.Located); ok {
		node = located.Node()
	}
	workers.Go(func() {
		node.Enter()
		stop(newSender(r).loop(ctx))
	})
	var received error
	workers.Go(func() {
		node.Enter()
		received = newReceiver(r).loop(ctx)
		stop(received)
	})
	stop(r.watch(ctx))
	conn.Abort()
	workers.Wait()
	conn.Close()
	if !errors.Is(received, ErrBroken) {
		return received // the sink has lost bytes, so a broken link must not hide that
	}
	return context.Cause(ctx)
}

// watch sends heartbeats, and returns when the peer's have stopped.
func (r *run) watch(ctx context.Context) error {
	var heard uint64
	for silent := 0; silent < silentBeats; silent++ {
		if err := notify.Tick(ctx, heartbeat); err != nil {
			return err
		}
		r.state.Update(func() { r.ackDue = true })
		if now := r.conn.Progress(); now != heard || r.applying.Load() {
			heard, silent = now, -1
		}
	}
	return broken(fmt.Errorf("nothing heard from the peer for %v", silentBeats*heartbeat))
}
