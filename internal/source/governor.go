package source

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	// defaultLimit is QEMU's downtime-limit, where the host cannot tell it.
	defaultLimit = 300 * time.Millisecond
	// qemuLag is how old QEMU's measure of the rate may be when it decides by it.
	qemuLag = 100 * time.Millisecond
	// smoothing is the time over which the governor takes the rate.
	smoothing = 50 * time.Millisecond
	// The queues get a share of the limit, and a larger one while no switchover is near.
	nearShare, farShare = 16, 4
	minBudget           = 4 * time.Millisecond
	// pausedBudget only keeps a change of the link from going unnoticed for long.
	pausedBudget = time.Second
)

// governor keeps the downtime within QEMU's limit.
//
// QEMU stops the guest once what is left would cross within the limit, at the rate at which
// its sockets drain. It takes what is queued here for sent, so the queues are kept to a small
// share of the limit. And pages that shrink well make the rate better than the last pass may
// get. So where QEMU could decide, the governor reads no faster than that pass can be counted on to go.
type governor struct {
	mu     sync.Mutex // guards the fields below
	starts []uint64   // by block, and one more: the bytes of RAM before it
	// reached is how far the first pass is through RAM.
	reached uint64
	rate    float64 // at which QEMU's stream is read, in bytes a second, as of at
	at      time.Time
}

func (g *governor) measure(blocks []rdmaproto.Block) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.starts = []uint64{0}
	for i, b := range blocks {
		g.starts = append(g.starts, g.starts[i]+b.Size)
	}
}

// reach notes a page of the first pass.
func (g *governor) reach(block int, offset uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.reached = max(g.reached, g.starts[block]+offset)
}

// took notes bytes that were read.
func (g *governor) took(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.age()
	g.rate += float64(n) / smoothing.Seconds()
}

func (g *governor) age() {
	now := time.Now()
	g.rate *= math.Exp(-now.Sub(g.at).Seconds() / smoothing.Seconds())
	g.at = now
}

// look returns the rate, and the least that QEMU has left. After the first pass, that is unknown.
func (g *governor) look(pass int64) (rate, left float64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.age()
	if pass > 1 || g.starts == nil {
		return g.rate, 0
	}
	return g.rate, float64(g.starts[len(g.starts)-1] - g.reached)
}

// steer fits the link to the state of the migration, and returns how long to wait before a read.
func (m *Migration) steer() (wait time.Duration) {
	link, status := m.session.Link, m.Host.Status()
	if m.loop.Is((*handover.Source).Decided) { // QEMU lifts its own cap then too
		link.Stop()
		link.Cap.Set(0)
		return 0
	}
	link.Cap.Set(status.Limits.Bandwidth)
	limit := cmp.Or(status.Limits.Downtime, defaultLimit)
	rate, left := m.governor.look(m.notices.pass.Load())
	// Up to this rate, QEMU has too much left to stop the guest.
	harmless := left / (limit + qemuLag).Seconds()
	budget := limit / nearShare
	// What is queued when QEMU lifts its cap crosses above that cap, so the queues stay short under one.
	if status.Paused && status.Limits.Bandwidth == 0 {
		budget = pausedBudget
	} else if harmless > 2*rate {
		budget = limit / farShare
	}
	link.Steer(max(minBudget, min(budget, pausedBudget)), status.Paused)

	sustainable := link.Sustainable()
	allowed := max(sustainable, harmless)
	if status.Paused || sustainable == 0 || rate <= allowed {
		return 0
	}
	link.Held()
	return time.Duration(float64(smoothing) * math.Log(rate/allowed))
}

// govern waits until the channel may read. One that has had no pages never waits, since it
// may bring the news that the guest is stopped.
func (c *channel) govern(ctx context.Context) {
	const recheck = 10 * time.Millisecond
	m := c.migration
	if c.passes == 1 {
		m.governor.reach(c.lastBlock, c.lastOffset)
	}
	for {
		wait := m.steer()
		if wait == 0 || c.passes == 0 || notify.Sleep(ctx, min(wait, recheck)) != nil || wait <= recheck {
			return
		}
	}
}
