package source

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	checkPage = 4096
	// CheckLanes is how many lanes a check has at most.
	CheckLanes = 8
)

// Link is what a check has found out about the way to a peer.
type Link struct {
	session.Status
	// Host is what the peer calls itself, and Aliases are its other names.
	Host    string
	Aliases []string
	// Block is how the peer has placed a block of shared memory.
	Block rdmaproto.Block
	// MaxPinned is what the peer would pin for one migration.
	MaxPinned uint64
	RoundTrip time.Duration
	// PortRate is that of this host's RDMA ports, in bytes a second, and Window what may be on its way.
	PortRate, Window uint64
}

// Check is a session without a guest. It writes to scratch memory at the peer, as a migration would.
type Check struct {
	Link
	ctx     context.Context
	session *session.Source
	data    checkData
	router  *placement.Router
}

// checkData is the pages that a check sends. They change only when none is on its way.
type checkData struct{ *ring }

func (checkData) Release(uint64) {}

// stage says whether all pages are staged from now on. None may be on its way.
func (c *Check) stage(all bool) {
	c.session.Pool.Router = c.router
	if all {
		c.session.Pool.Router = nil
	}
}

// WithCheck opens a check with one lane, and runs do on it. The peer allows it 30 seconds.
func WithCheck(ctx context.Context, config session.Config, peer string, do func(*Check) error) (err error) {
	c := new(Check)
	if c.data.ring, err = newRing(rdmaproto.CheckSize); err != nil {
		return err
	}
	defer c.data.close()
	rand.Read(c.data.mem)
	config.Compress = lane.Off
	if c.session, err = session.Dial(ctx, config, peer, rdmaproto.Hello{Check: true, ID: report.NewID()}, slog.New(slog.DiscardHandler)); err != nil {
		return err
	}
	defer c.session.Close()
	var routing sync.WaitGroup
	defer routing.Wait()
	var stop context.CancelCauseFunc
	c.ctx, stop = notify.Join(ctx, c.session.Context())
	defer stop(nil)
	if err = c.agree(); err == nil {
		routing.Go(func() { stop(c.router.Serve(c.ctx, c.session.Call)) })
		err = do(c)
	}
	if err != nil {
		c.session.Abort(rdmaproto.Failure{Cause: err.Error()})
		return err
	}
	c.session.ExpectEnd()
	_ = c.session.Notify(c.ctx, rdmaproto.Done{}) // a trial may have been meant to end the session
	return nil
}

func (c *Check) agree() (err error) {
	s := c.session
	if c.RoundTrip, err = s.RoundTrip(c.ctx); err != nil {
		return err
	}
	var table rdmaproto.Table
	if err := s.Call(c.ctx, rdmaproto.Blocks{PageSize: checkPage, Blocks: []rdmaproto.Block{{Name: "check", Size: rdmaproto.CheckSize}}}, &table); err != nil {
		return err
	}
	if c.router, err = placement.NewRouter(table, s.Window); err != nil || len(table.Blocks) != 1 {
		return errors.New("the peer's block table is malformed")
	}
	c.router.Expect(nil, 1, 0, 0, rdmaproto.CheckSize)
	c.Status, c.Host, c.Aliases = s.Status(), session.Printable(s.Welcome.Host), s.Welcome.Aliases
	c.Block, c.MaxPinned, c.PortRate, c.Window = table.Blocks[0], table.MaxBytes, s.Rate, s.Window
	c.stage(false)
	s.Link.Steer(flow.Goal{Paused: true, Downtime: flow.DefaultDowntime})
	return s.GrowPool(c.ctx, 1)
}

// Rate sends for about d on that many lanes, and returns the bytes a second.
func (c *Check) Rate(lanes int, staged bool, d time.Duration) (uint64, error) {
	c.stage(staged)
	if err := c.session.GrowPool(c.ctx, lanes); err != nil {
		return 0, err
	}
	// The first batches wait for keys and for the window.
	if _, err := c.flood(d / 4); err != nil {
		return 0, err
	}
	began := time.Now()
	sent, err := c.flood(d)
	return uint64(float64(sent) / time.Since(began).Seconds()), err
}

// flood sends one batch on each lane at least, and returns once the peer has applied all.
func (c *Check) flood(d time.Duration) (sent int, err error) {
	pool := c.session.Pool
	for began, n := time.Now(), 0; err == nil && (n < pool.Size() || time.Since(began) < d); n++ {
		offset, batch := n*cachedBatch%rdmaproto.CheckSize, c.newBatch()
		batch.AddPages(0, uint64(offset), c.data.mem[offset:][:cachedBatch])
		sent += cachedBatch
		err = pool.Submit(c.ctx, batch)
	}
	return sent, cmp.Or(err, pool.Drain(c.ctx))
}

func (c *Check) newBatch() *lane.Batch {
	b := lane.NewBatch()
	b.Ring = c.data
	return b
}
