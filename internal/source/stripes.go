package source

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/lane"
)

// One thread of QEMU feeds the stripes, so more would add nothing. The least gets past a
// cap on each connection even on a small host.
const minStripes, maxStripes = 4, 8

// countStripes returns over how many lanes the pages of a single channel go, or 0.
func (m *Migration) countStripes() int {
	if m.placing.multifd > 0 {
		return 0
	}
	if m.Stripes != 0 {
		return m.Stripes
	}
	n := max(minStripes, min(max(runtime.NumCPU()/2, m.session.Links()), maxStripes))
	if m.session.Links() > 0 { // each RDMA connection pins the ring for itself
		n = int(min(uint64(n), m.session.Pinnable()/2/uint64(len(m.main.ring.mem))))
	}
	if n < 2 {
		return 0
	}
	return n
}

// stripe gives the main channel's pages lanes of their own. Each has its own connection, and
// its own thread at the destination.
func (c *channel) stripe(ctx context.Context, pages lane.Pages) error {
	n := c.migration.countStripes()
	if n == 0 {
		return nil
	}
	pages.AckEvery, pages.Road = pages.AckEvery/n, min(pages.Road, c.migration.session.Memory(n).Road)
	stripes := make([]*lane.Lane, n)
	group, ctx := errgroup.WithContext(ctx)
	for i := range stripes {
		group.Go(func() (err error) {
			if stripes[i], err = c.migration.session.ConnectStripe(ctx, i); err == nil {
				stripes[i].CarryPages(pages)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	c.stripes, c.limit = stripes, min(c.limit, pages.AckEvery)
	return nil
}
