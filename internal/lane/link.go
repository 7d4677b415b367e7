package lane

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
)

// The ways to compress.
const (
	Auto   = "auto"
	Off    = "off"
	Fast   = "fast"
	Strong = "strong"
)

// A round trip that is longer than this counts in the downtime.
const farRoundTrip = 2 * time.Millisecond

// Shared is what all of a process's migrations share.
type Shared struct {
	Workers *shrink.Pool
	// A link carries both ways at once, so each has the whole of a cap.
	Outflow, Inflow Cap

	links atomic.Int32 // that share the workers
}

// NewShared returns it with a cap in bytes a second, or 0 for none.
func NewShared(maxBandwidth uint64) *Shared {
	s := &Shared{Workers: shrink.NewPool()}
	s.SetCap(maxBandwidth)
	return s
}

// SetCap changes the cap, for migrations under way too.
func (s *Shared) SetCap(maxBandwidth uint64) {
	s.Outflow.Set(maxBandwidth)
	s.Inflow.Set(maxBandwidth)
}

// Link is the way to the peer, as all of one migration's lanes find it. It decides how much
// work a batch is worth.
type Link struct {
	// Cap limits this migration alone.
	Cap Cap
	// RDMA says whether the pages go over that fabric.
	RDMA atomic.Bool
	// Unchanged and Saved count bytes as [Tally] does. They may be replaced before the first batch.
	Unchanged, Saved *atomic.Uint64

	compress string
	workers  *shrink.Pool
	links    *atomic.Int32
	shares   [2]*Share
	table    atomic.Pointer[shrink.Table]

	life     context.Context
	end      context.CancelFunc
	encoding sync.WaitGroup

	budget          atomic.Int64 // the time that a batch may wait for the link
	paused, stopped atomic.Bool
	backlog         atomic.Int64 // bytes that are encoded and due, and not acknowledged
	slow            atomic.Bool  // the meter's

	mu        sync.Mutex // guards the fields below
	roundTrip roundTrip
	meter     meter
	ratios    ratios
	heldAt    time.Time
}

// NewLink returns the link of a migration that compresses in that way.
func NewLink(shared *Shared, compress string) *Link {
	k := &Link{compress: compress, workers: shared.Workers, links: &shared.links, Unchanged: new(atomic.Uint64), Saved: new(atomic.Uint64)}
	k.shares = [...]*Share{k.Cap.Share(), shared.Outflow.Share()}
	k.life, k.end = context.WithCancel(context.Background())
	k.links.Add(1)
	context.AfterFunc(k.life, func() { k.links.Add(-1) })
	k.meter.fastEnough = func() float64 { return k.workers.Capacity(shrink.Fast) }
	k.Steer(20*time.Millisecond, false)
	return k
}

// UseTable makes pages that come again go in parts. The link takes over the table.
func (k *Link) UseTable(table *shrink.Table) { k.table.Store(table) }

// Close returns once no batch is being read. None may be sent any more.
func (k *Link) Close() {
	k.end()
	k.encoding.Wait()
	k.table.Swap(nil).Close()
}

// Steer says how long a batch may wait for the link, and whether the guest is paused, so that no
// page will come again.
func (k *Link) Steer(budget time.Duration, paused bool) {
	k.budget.Store(int64(budget))
	k.paused.Store(paused)
}

// Stop says that the guest is stopped. QEMU has no more to decide, so the queues may be long.
func (k *Link) Stop() { k.stopped.Store(true) }

// Held says that the caller is keeping QEMU waiting, which is why the link has room.
func (k *Link) Held() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.heldAt = time.Now()
}

// Times say where a link's batches have waited so far.
type Times struct {
	// Capped is for how long this side's caps have held them back, and Carrying for how long the link and the peer have.
	Capped, Carrying time.Duration
	// PeerBusy means that the peer has had little time to spare of late.
	PeerBusy bool
	// HeldAt is when QEMU was last kept waiting for the link's sake.
	HeldAt time.Time
}

// Times returns them.
func (k *Link) Times() Times {
	k.mu.Lock()
	defer k.mu.Unlock()
	return Times{k.shares[0].Waited() + k.shares[1].Waited(), k.meter.carrying, k.meter.peerBusy >= busy, k.heldAt}
}

// Sustainable returns the rate of QEMU's stream, in bytes a second, that a last pass could be
// counted on to keep up. It returns 0 if the present rate is no better than that.
func (k *Link) Sustainable() float64 {
	const tolerance = 1.2
	k.mu.Lock()
	defer k.mu.Unlock()
	expected := k.ratios.expected()
	if !k.slow.Load() || k.ratios.recent*tolerance >= expected {
		return 0
	}
	return tolerance * k.meter.rate / expected
}

// delivered takes the last of some batches that were acknowledged together, and their weight.
func (k *Link) delivered(last flight, weight int, peerBusy uint8, now time.Time) conditions {
	k.backlog.Add(-int64(weight))
	k.mu.Lock()
	defer k.mu.Unlock()
	c := conditions{budget: time.Duration(k.budget.Load()), least: minWindow}
	if k.RDMA.Load() && !k.isCapped() {
		c.least = max(minWindow, int(min(rdmaWindow, k.meter.rate*(k.roundTrip.base+rdmaWindowTime).Seconds())))
	}
	if last.asked {
		k.roundTrip.note(last.since, now, last.window <= minWindow, c.budget)
	}
	c.base = k.roundTrip.base
	k.meter.note(last, weight, c.base, peerBusy, &k.ratios, now)
	k.slow.Store(k.meter.slow(now))
	if k.slow.Load() && k.ratios.shrinking() {
		c.rate = k.meter.rate
	}
	return c
}

// awaitProbe lets the queues run empty, if the round trip is to be measured anew.
func (k *Link) awaitProbe(ctx context.Context) error {
	k.mu.Lock()
	wait := time.Until(k.roundTrip.probeAt)
	k.mu.Unlock()
	if wait <= 0 || k.stopped.Load() {
		return nil
	}
	return notify.Sleep(ctx, wait)
}

// pay waits until the caps let n more bytes cross.
func (k *Link) pay(ctx context.Context, n int) error {
	for _, share := range k.shares {
		if err := share.Take(ctx, n); err != nil {
			return err
		}
	}
	return nil
}

func (k *Link) isCapped() bool { return k.shares[0].limits() || k.shares[1].limits() }

var pad [128 << 10]byte

// KeepWarm sends padding on a lane of a long link, until the guest is stopped. TCP lets a
// connection that has been idle send only a few segments in each round trip. The padding
// takes a hundredth of the link at most.
func (l *Lane) KeepWarm(ctx context.Context) error {
	const interval, share = 150 * time.Millisecond, 0.01 // TCP counts 200 ms as idle
	k := l.Link
	for notify.Tick(ctx, interval) == nil && !k.stopped.Load() {
		k.mu.Lock()
		far, size := k.roundTrip.base > farRoundTrip, min(len(pad), int(k.meter.rate*interval.Seconds()*share))
		k.mu.Unlock()
		if far && k.pay(ctx, size) == nil {
			l.state.Update(func() { l.window.padding = size })
		}
	}
	return nil
}
