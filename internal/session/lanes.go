package session

import (
	"cmp"
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Route is how a channel's stream travels.
type Route uint8

// The routes.
const (
	// BesidePool is for a stream whose pages the pool carries. It keeps to TCP, since the seal may break RDMA connections.
	BesidePool Route = iota
	// WithPages is for a stream that has all of its pages in it, and takes RDMA where there is any.
	WithPages
	// Urgent is for one whose pages the guest waits for. They wait for no window, worker or cap of this side.
	Urgent
)

// Connect dials the lane of a channel's stream. What the peer sends on it goes to sink.
func (s *Source) Connect(ctx context.Context, channel int, route Route, sink lane.Sink) (*lane.Lane, error) {
	l := &lane.Lane{Number: streamLane(channel), Stream: sink}
	if route != Urgent {
		l.Link = s.Link
	}
	return l, s.connect(ctx, l, route == WithPages)
}

func (s *Source) connect(ctx context.Context, l *lane.Lane, preferRDMA bool) error {
	d := &dialled{id: l.Number, onRDMA: preferRDMA && len(s.links) > 0}
	if err := s.redial(ctx, d, true); err != nil {
		return s.explain(d.id, err)
	}
	s.run(d, l)
	return nil
}

// PoolSize returns how many lanes should carry the pages of so many multifd channels. Each has a thread on each side.
func (s *Source) PoolSize(channels int) int {
	// One thread of QEMU feeds no more than usualMost. On TCP, the least gets past a cap on each connection.
	const leastOnTCP, usualMost, mostOnTCP, pinnedEach = 4, 8, 16, 4 << 20
	cores := runtime.GOMAXPROCS(0)
	size := min(max(leastOnTCP, min(cores/2, usualMost), channels), mostOnTCP)
	if len(s.links) > 0 {
		size = max(len(s.links), min(cores, usualMost, int(s.config.RDMA.Pinnable()/pinnedEach)))
	}
	return cmp.Or(s.config.PoolSize, min(size, rdmaproto.MaxPoolLanes))
}

// GrowPool sees to it that the pool has size lanes.
func (s *Source) GrowPool(ctx context.Context, size int) error {
	var added []*lane.Lane
	group, ctx := errgroup.WithContext(ctx)
	for i := s.Pool.Size(); i < size; i++ {
		l := &lane.Lane{Number: rdmaproto.FirstPoolLane + i, Link: s.Link}
		added = append(added, l)
		group.Go(func() error { return s.connect(ctx, l, true) })
	}
	err := group.Wait()
	if err == nil {
		s.Pool.Add(added...)
	}
	return err
}

// IsFenced says whether the peer's NIC writes to the guest.
func (s *Source) IsFenced() bool { return len(s.links) > 0 && !s.EncryptsRDMA }

// retiresPool says whether the first seal ends the pool. Both sides go by the welcome alone, since
// the destination may have accepted an RDMA dial that has failed at the source.
func retiresPool(w *rdmaproto.Welcome) bool { return len(w.RDMA) > 0 && !w.Encrypt }

// EndPlacing comes before the first seal. No batch may be submitted meanwhile.
func (s *Source) EndPlacing(ctx context.Context) error {
	retires := retiresPool(&s.Welcome)
	// The fence breaks the pool's connections, with any acknowledgement that is still on them.
	if retires {
		if err := s.Pool.Drain(ctx); err != nil {
			return err
		}
	}
	s.state.Update(func() { s.placingEnded, s.poolRetired = true, retires })
	return nil
}

// Rings returns the memory for the bytes that await acknowledgement: in all, and for each of so many channels.
func (s *Source) Rings(channels int) (all, each int) {
	// The usual sizes leave the rest of 64 MiB for channels that come unannounced.
	const usualRings, usualRing = 48 << 20, 8 << 20
	rings := min(max(usualRings, s.Window), s.config.maxWindow())
	if s.IsFenced() { // rings are pinned then, and half of the limit is for the connections' own buffers
		rings = min(rings, s.config.RDMA.Pinnable()/2)
	}
	return int(rings), int(min(max(usualRing, s.Window/uint64(max(1, channels))), rings/uint64(channels+1)))
}
