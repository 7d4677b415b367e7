package simulation

import (
	"context"
	"flag"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

const seedsInCI = 2000

var maxFailures = flag.Int("max-failures", 5, "stop the seeds once so many have failed")

func seedRange(t *testing.T) (first, last uint64) {
	text := os.Getenv("QRDMA_SEED")
	if text == "" {
		return 0, seedsInCI - 1
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(from, 10, 64)
	last, err2 := strconv.ParseUint(to, 10, 64)
	if err1 != nil || err2 != nil || last < first {
		t.Fatalf("QRDMA_SEED is %q; give a number, or a range such as 0-999", text)
	}
	return first, last
}

func TestSeeds(t *testing.T) {
	const workers = 2
	first, last := seedRange(t)
	var seen census
	var running sync.WaitGroup
	for worker := range uint64(workers) {
		running.Go(func() {
			for seed := first + worker; seed <= last && seen.count("failed") < *maxFailures; seed += workers {
				// The label puts the seed in the stack of any goroutine that panics.
				pprof.Do(t.Context(), pprof.Labels("QRDMA_SEED", fmt.Sprint(seed)), func(context.Context) {
					if !t.Run(fmt.Sprint("QRDMA_SEED=", seed), func(t *testing.T) {
						simulate(t, randomScenario(seed), nil, func(w *world) {
							judge(w)
							seen.add(w.traits()...)
						})
					}) {
						seen.add("failed")
					}
				})
			}
		})
	}
	running.Wait()
	t.Log(seen.counts)
	if last-first+1 < seedsInCI || t.Failed() {
		return
	}
	for _, trait := range wantedTraits {
		if n := seen.count(trait); n < 5 {
			t.Errorf("only %d seeds have shown this: %v", n, trait)
		}
	}
}

// wantedTraits are what the seeds must have really done, and not only set out to.
var wantedTraits = []any{
	reset, strand, silence, outage, blackHole, loseDevice, loseRDMA,
	loseLink, stopSource, stopDestination, cancelMigration, killDestination,
	qemusim.TLS, qemusim.EarlyDevice, qemusim.UnknownConfig, qemusim.IgnoreShared,
	qemusim.UnknownSection, qemusim.UnknownCommand, qemusim.UnknownRecord, qemusim.CompressedPages, qemusim.CompressedPackets, qemusim.NoEnd,
	"pinned", "odp", "staged", "relay", "written by RDMA", "relayed after placing", "resumed", "resumed several times",
	"resumed while relaying", "finished over TCP", "refused", "outcome unknown",
	"moved by QMP", "moved by libvirt", "moved to a QMP host from a bare one", "moved by postcopy",
	"taken back by QMP after the load", "resumed from postcopy", "split by postcopy",
	"placed in private memory", "cleared in fresh memory", "left alone in fresh memory", "swept",
	"spread over TCP", "spread over RDMA", "spread over several devices", "resumed on one lane of the pool",
	"placed beside VFIO", "placed beside several VFIO devices", "placed beside Proxmox's state", "placed behind other sections",
	"written by RDMA before postcopy", "placed in private memory before postcopy", "placed in huge pages before postcopy",
	"spread before postcopy", "placed by multifd before postcopy", "placed before an early switch",
	"placed before a late preempt channel", "placed beside an early preempt channel",
	"placed with postcopy left unused", "relayed between placing and postcopy", "compressed before postcopy",
	"compressed by choice", "compressed over RDMA", "compressed while relaying", "compressed in postcopy", "compressed and resumed",
	"parts left out by choice", "parts left out beside WRITEs", "parts left out in private memory", "parts left out and verified",
	"parts left out and resumed", "parts left out beside XBZRLE", "parts left out before relaying", "parts left out before postcopy",
	"parts left out by a small table",
	"resumed on mlx5", "resumed on irdma", "resumed on bnxt_re", "resumed on cxgb4", "encrypted and resumed on RDMA",
	"encrypted and resumed on TCP", "encrypted and cut in the pool on TCP", "encrypted on TCP after RDMA",
}

func (w *world) traits() (traits []any) {
	r := w.source.Report()
	for _, b := range r.Blocks {
		traits = append(traits, string(b.Placement))
	}
	completed := w.source.err == nil
	recordsOnTCP := completed && r.Encrypted && w.Transport == session.TCP
	for _, k := range w.struck {
		if completed != slices.Contains(fatal, k) {
			traits = append(traits, k)
		}
	}
	for trait, shown := range map[any]bool{
		w.Guest.Obstacle:         completed,
		"written by RDMA":        completed && r.BytesRDMA > 0,
		"relayed after placing":  completed && r.BytesDirect > 0 && w.Guest.Obstacle != "",
		"resumed":                completed && r.Reconnects > 0,
		"resumed several times":  completed && r.Reconnects > 2,
		"resumed while relaying": completed && r.Reconnects > 0 && w.Guest.Obstacle.Early(),
		"finished over TCP":      completed && r.BytesRDMA > 0 && r.Transport == session.TCP,
		"refused":                !completed && !r.OutcomeUnknown,
		"outcome unknown":        r.OutcomeUnknown,

		"encrypted and resumed on TCP":         recordsOnTCP && r.Reconnects > 0,
		"encrypted and cut in the pool on TCP": recordsOnTCP && w.link.pool.cuts > 0,
		"encrypted on TCP after RDMA":          completed && w.Encrypt != "" && w.Transport != session.TCP && r.Transport == session.TCP && r.Reconnects > 0,

		"moved by QMP":                        completed && w.From == handover.QMP && w.hosts.to.hasRun && w.To == handover.QMP,
		"moved by libvirt":                    completed && w.From == handover.Libvirt,
		"moved to a QMP host from a bare one": completed && w.From == handover.Bare && w.hosts.to.hasRun && w.To == handover.QMP,
		"moved by postcopy":                   completed && w.Guest.EntersPostcopy,
		"taken back by QMP after the load":    !completed && w.From == handover.QMP && w.started && w.hosts.from.runs(),
		"resumed from postcopy":               w.hosts.to.status == "postcopy-paused" && w.hosts.from.runs(),
		"split by postcopy":                   w.hosts.from.status == "postcopy-paused",
	} {
		if shown {
			traits = append(traits, trait)
		}
	}
	if resumed := completed && r.Reconnects > 0 && r.Transport == session.RDMA; resumed && r.Encrypted {
		traits = append(traits, "encrypted and resumed on RDMA")
	} else if resumed && w.NIC != nil {
		traits = append(traits, "resumed on "+w.NIC.Name)
	}
	if completed {
		traits = slices.Concat(traits, w.placingTraits(), w.shrinkingTraits())
	}
	return traits
}

// placingTraits are those of a migration that has completed.
func (w *world) placingTraits() (traits []any) {
	g, r := w.Guest, w.source.Report()
	has := func(is func(qemusim.Block) bool) bool { return slices.ContainsFunc(g.Blocks, is) }
	placed := r.BytesDirect > 0 && w.placesThroughout()
	private := placed && w.ram.access.private.Load() > 0
	spread := len(w.link.pool.used) > 1
	switched := placed && g.EntersPostcopy
	oldContent := placed && w.Backing == stale && !g.Postcopy
	for trait, shown := range map[string]bool{
		"placed in private memory":   private,
		"cleared in fresh memory":    oldContent && r.BytesZero > 0 && has(w.isFresh),
		"left alone in fresh memory": oldContent && w.skipsAPageOf(w.isFresh),
		"swept":                      oldContent && w.skipsAPageOf(func(b qemusim.Block) bool { return b.Shared && !w.Unnamed }),

		"spread over TCP":                 spread && w.Transport == session.TCP && w.Encrypt == "",
		"spread over RDMA":                spread && r.BytesRDMA > 0,
		"spread over several devices":     spread && r.BytesRDMA > 0 && w.Devices > 1,
		"resumed on one lane of the pool": w.link.pool.cuts > 0 && r.Reconnects > 0 && !slices.ContainsFunc(w.struck, func(k kind) bool { return k != cutPoolLane }),

		"placed beside VFIO":                 placed && g.VFIO > 0,
		"placed beside several VFIO devices": placed && g.VFIO > 1,
		"placed beside Proxmox's state":      placed && g.Proxmox,
		"placed behind other sections":       placed && g.OthersFirst && (g.VFIO > 0 || g.Proxmox),

		"written by RDMA before postcopy":          switched && r.BytesRDMA > 0,
		"placed in private memory before postcopy": switched && private,
		"placed in huge pages before postcopy":     switched && has(func(b qemusim.Block) bool { return b.Huge }),
		"spread before postcopy":                   switched && spread,
		"placed by multifd before postcopy":        switched && g.Multifd > 0,
		"placed before an early switch":            switched && g.SwitchesEarly,
		"placed before a late preempt channel":     switched && g.Preempt && g.Style != qemusim.QEMU72,
		"placed beside an early preempt channel":   switched && g.Preempt && g.Style == qemusim.QEMU72,
		"placed with postcopy left unused":         placed && g.Postcopy && !g.EntersPostcopy,
		"relayed between placing and postcopy":     g.EntersPostcopy && g.Obstacle != "" && r.BytesDirect > 0,
		"compressed before postcopy":               g.EntersPostcopy && w.compresses(),
	} {
		if shown {
			traits = append(traits, trait)
		}
	}
	return traits
}

// shrinkingTraits are those of a migration that has completed.
func (w *world) shrinkingTraits() (traits []any) {
	g, r := w.Guest, w.source.Report()
	compressed, parts := r.BytesSavedByCompression > 0, r.BytesUnchanged > 0
	for trait, shown := range map[string]bool{
		"compressed by choice":      compressed && w.Compress == lane.Auto,
		"compressed over RDMA":      compressed && r.Transport == session.RDMA && r.BytesDirect > 0,
		"compressed while relaying": compressed && r.BytesDirect == 0,
		"compressed in postcopy":    compressed && g.EntersPostcopy,
		"compressed and resumed":    compressed && r.Reconnects > 0,

		"parts left out by choice":         parts && w.Compress == lane.Auto,
		"parts left out beside WRITEs":     parts && r.BytesRDMA > 0,
		"parts left out in private memory": parts && w.ram.access.private.Load() > 0,
		"parts left out and verified":      parts && w.Verify,
		"parts left out and resumed":       parts && r.Reconnects > 0,
		"parts left out beside XBZRLE":     parts && g.XBZRLE,
		"parts left out before relaying":   parts && g.Obstacle != "",
		"parts left out before postcopy":   parts && g.EntersPostcopy,
		"parts left out by a small table":  parts && w.DeltaMemory != nil && *w.DeltaMemory < 1<<20,
	} {
		if shown {
			traits = append(traits, trait)
		}
	}
	return traits
}

// skipsAPageOf leaves out the first and the last page of a block, which the probe may clear.
func (w *world) skipsAPageOf(is func(qemusim.Block) bool) bool {
	for i, b := range w.Guest.Blocks {
		for page := 1; is(b) && page < b.Pages-1; page++ {
			if w.stream.Skips(i, page*w.stream.PageSize) {
				return true
			}
		}
	}
	return false
}

type census struct {
	mu     sync.Mutex
	counts map[any]int
}

func (c *census) add(traits ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[any]int{}
	}
	for _, trait := range traits {
		c.counts[trait]++
	}
}

func (c *census) count(trait any) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[trait]
}
