package dest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const checkTimeout = 30 * time.Second

// check is a session without a guest. The peer writes to scratch memory as it
// would to a block, to measure the link.
type check struct {
	session *session.Destination
	memory  memory
	scratch []byte
}

// NewCheck returns the handler for a session that asks for a check.
func NewCheck(s *session.Destination, budget *placement.Budget) session.Handler {
	c := &check{session: s}
	c.memory.init(s, budget, report.NewTracker("", "", "", ""))
	return c
}

func (c *check) Describe(*rdmaproto.Welcome) {}
func (c *check) Stream(int) lane.Sink        { return nil }

func (c *check) Pages() lane.PageSink {
	return &pages{memory: &c.memory, isUnwanted: func() bool { return false }}
}

func (c *check) Run(ctx context.Context) {
	ctx, cancel := context.WithTimeoutCause(ctx, checkTimeout, errors.New("the check takes too long"))
	defer cancel()
	if err := c.serve(ctx); err != nil {
		c.session.Abort(rdmaproto.Failure{Cause: err.Error()})
	}
	c.memory.close()
	_ = unix.Munmap(c.scratch)
}

func (c *check) serve(ctx context.Context) error {
	for {
		in, err := c.session.Receive(ctx)
		switch in.Type {
		case rdmaproto.Blocks{}.Type():
			err = answer(ctx, in, c.agree)
		case rdmaproto.Register{}.Type():
			err = answer(ctx, in, c.memory.register)
		case rdmaproto.Revoke{}.Type():
			err = answer(ctx, in, c.revoke)
		case rdmaproto.Done{}.Type():
			return nil
		default:
			err = cmp.Or(err, in.Unexpected())
		}
		if err != nil {
			return err
		}
	}
}

// revoke shows whether the device keeps to a fence, while the peer writes on.
func (c *check) revoke(ctx context.Context, _ rdmaproto.Revoke) (any, error) {
	const watch = 200 * time.Millisecond
	c.memory.abandon()
	if err := c.session.Revoke(); err != nil {
		return nil, err
	}
	clear(c.scratch)
	err := notify.Sleep(ctx, watch)
	return rdmaproto.Revoked{Landed: bytes.Count(c.scratch, []byte{0}) < len(c.scratch)}, err
}

func (c *check) agree(ctx context.Context, request rdmaproto.Blocks) (reply any, err error) {
	const pageSize = 4096
	if c.scratch != nil || len(request.Blocks) != 1 || request.Blocks[0].Size != rdmaproto.CheckSize || request.PageSize != pageSize {
		return nil, handover.ErrOutOfTurn
	}
	if c.scratch, err = unix.Mmap(-1, 0, rdmaproto.CheckSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON|unix.MAP_POPULATE); err != nil {
		return nil, err
	}
	block := &ramblocks.Block{Memory: c.scratch, FileSystem: "tmpfs", Extents: []ramblocks.Extent{{Length: rdmaproto.CheckSize}}, Unnamed: true}
	return c.memory.plan(ctx, request, []ram.Found{ram.Mapped(block, nil, false)})
}
