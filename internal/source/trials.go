package source

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Trial is one thing that a migration counts on, and a way to show it between two hosts.
type Trial struct {
	Name string
	run  func(*Check) error
}

// Run tries it in a session of its own, in which the peer checks each batch in its memory and
// no broken connection is made anew. It gives [errors.ErrUnsupported] if it does not apply.
func (t Trial) Run(ctx context.Context, config session.Config, peer string) error {
	config.Verify, config.ResumeTimeout, config.ResumeTimeoutIsDefault = true, 0, false
	return WithCheck(ctx, config, peer, t.run)
}

const checkPages = rdmaproto.CheckSize / checkPage

// Trials are the conformance checks.
var Trials = []Trial{
	{"large, gathered and scattered writes land whole", (*Check).tryShapes},
	{"staged and written pages replace each other on all lanes", (*Check).tryTurns},
	{"a key that was given back is refused", (*Check).tryStaleKey},
	{"no write lands after the fence", (*Check).tryFence},
}

// sendPages sends new content, and returns once the peer has checked it. place gives each
// lane's n-th page its place in the ring and in the block.
func (c *Check) sendPages(count int, place func(lane, n int) (from, to int)) error {
	rand.Read(c.data.mem)
	pool := c.session.Pool
	for i := range pool.Size() {
		batch := c.newBatch()
		for n := range count {
			from, to := place(i, n)
			batch.AddPages(0, uint64(to*checkPage), c.data.mem[from*checkPage:][:checkPage])
		}
		if err := pool.Submit(c.ctx, batch); err != nil {
			return err
		}
	}
	return pool.Drain(c.ctx)
}

func inPlace(_, n int) (from, to int) { return n, n }

func (c *Check) tryShapes() error {
	const pieces = 256 // more than any device takes in one request
	err := c.sendPages(checkPages, inPlace)
	if err == nil {
		err = c.sendPages(pieces, func(_, n int) (int, int) { return 2 * n, n })
	}
	if err == nil {
		err = c.sendPages(pieces, func(_, n int) (int, int) { return n, checkPages - 1 - 3*n })
	}
	return err
}

func (c *Check) tryTurns() error {
	const turns, share = 4, checkPages / CheckLanes
	err := c.session.GrowPool(c.ctx, CheckLanes)
	for turn := 0; turn < turns && err == nil; turn++ {
		c.stage(turn%2 == 0)
		err = c.sendPages(share, func(lane, n int) (int, int) { return lane*share + n, (lane+turn)%CheckLanes*share + n })
	}
	return err
}

func (c *Check) tryStaleKey() error {
	if c.Block.Placement != rdmaproto.Pinned {
		return fmt.Errorf("the peer pins nothing: %w", errors.ErrUnsupported)
	}
	if err := c.sendPages(1, inPlace); err != nil {
		return err
	}
	if _, _, direct, err := c.router.Route(c.ctx, 1, 0, 0, checkPage); err != nil || !direct {
		return errors.Join(err, fmt.Errorf("the peer has no room to pin: %w", errors.ErrUnsupported))
	}
	if err := c.session.Call(c.ctx, rdmaproto.Register{Retire: []rdmaproto.Chunk{{}}}, nil); err != nil {
		return err
	}
	// The router has not heard of that.
	switch err := c.sendPages(1, inPlace); {
	case err == nil:
		return errors.New("a write with that key has landed")
	case errors.Is(err, lane.ErrBroken) || errors.As(err, new(*session.PeerFailed)):
		return nil
	default:
		return err
	}
}

func (c *Check) tryFence() error {
	if !c.session.IsFenced() {
		return fmt.Errorf("no NIC writes to the peer's memory: %w", errors.ErrUnsupported)
	}
	if err := c.sendPages(1, inPlace); err != nil {
		return err
	}
	if err := c.session.EndPlacing(c.ctx); err != nil {
		return err
	}
	whole := c.ctx
	var stop context.CancelFunc
	c.ctx, stop = context.WithCancel(whole)
	var flooding sync.WaitGroup
	flooding.Go(func() { _, _ = c.flood(time.Minute) }) // it is meant to be cut off
	const runUp = 20 * time.Millisecond
	_ = notify.Sleep(whole, runUp) // the call sees the end of the session
	var revoked rdmaproto.Revoked
	err := c.session.Call(whole, rdmaproto.Revoke{}, &revoked)
	stop()
	flooding.Wait()
	if c.ctx = whole; err == nil && revoked.Landed {
		return errors.New("a write has landed after the peer had ended all access")
	}
	return err
}
