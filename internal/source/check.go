package source

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Link is what a check has found out about the way to a peer.
type Link struct {
	session.Status
	// Host is what the peer calls itself.
	Host string
	// Block is how the peer has placed a block of shared memory.
	Block rdmaproto.Block
	// MaxPinned is what the peer would pin for one migration.
	MaxPinned uint64
	RoundTrip time.Duration
	// Rate is one lane's, in bytes a second.
	Rate uint64
}

// Check writes to scratch memory at the peer for about d, as a migration would.
func Check(ctx context.Context, config session.Config, peer string, d time.Duration) (link Link, err error) {
	const ringSize = 2 << 20
	ring, err := newRing(ringSize)
	if err != nil {
		return link, err
	}
	defer ring.close()
	rand.Read(ring.mem)
	s, err := session.Dial(ctx, config, peer, rdmaproto.Hello{Check: true, ID: report.NewID()}, slog.New(slog.DiscardHandler))
	if err != nil {
		return link, err
	}
	defer s.Close()
	ctx, cancel := notify.Join(ctx, s.Context())
	defer cancel(nil)
	if err := link.measure(ctx, s, ring.mem, d); err != nil {
		s.Abort(rdmaproto.Failure{Cause: err.Error()})
		return link, err
	}
	link.Status, link.Host = s.Status(), session.Printable(s.Welcome.Host)
	s.ExpectEnd()
	return link, s.Notify(ctx, rdmaproto.Done{})
}

var errFinished = errors.New("finished")

func (link *Link) measure(ctx context.Context, s *session.Source, data []byte, d time.Duration) error {
	began := time.Now()
	if err := s.Call(ctx, rdmaproto.Ping{}, nil); err != nil {
		return err
	}
	link.RoundTrip = time.Since(began)
	var table rdmaproto.Table
	if err := s.Call(ctx, rdmaproto.Blocks{PageSize: 4096, Blocks: []rdmaproto.Block{{Name: "check", Size: rdmaproto.CheckSize}}}, &table); err != nil {
		return err
	}
	router, err := placement.NewRouter(table)
	if err != nil || len(table.Blocks) != 1 {
		return errors.New("the peer's block table is malformed")
	}
	link.Block, link.MaxPinned = table.Blocks[0], table.MaxBytes
	lanes, err := s.Connect(ctx, 0, lane.Discard)
	if err != nil {
		return err
	}
	lanes.Bulk.CarryPages(lane.Pages{Router: router, Ring: data, AckEvery: len(data) / 4, Verify: s.Verify, ByRDMA: new(atomic.Uint64), Log: s.Log})

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return router.Serve(ctx, s.Call) })
	group.Go(func() (err error) {
		router.Expect(nil, 1, 0, 0, rdmaproto.CheckSize)
		var sent uint64
		for began = time.Now(); err == nil && (sent == 0 || time.Since(began) < d); sent += maxBatch {
			batch := lanes.Bulk.NewBatch()
			batch.AddPages(0, sent%rdmaproto.CheckSize, data[sent%uint64(len(data)):][:maxBatch])
			err = lanes.Bulk.Send(ctx, batch)
		}
		if err = errors.Join(err, lanes.Bulk.Drain(ctx)); err != nil {
			return err
		}
		link.Rate = uint64(float64(sent) / time.Since(began).Seconds())
		return errFinished
	})
	if err := group.Wait(); !errors.Is(err, errFinished) {
		return err
	}
	return nil
}
