package simulation

import (
	"context"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

const seedsInCI = 2000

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
	const workers, maxFailures = 2, 5
	first, last := seedRange(t)
	var seen census
	var running sync.WaitGroup
	for worker := range uint64(workers) {
		running.Go(func() {
			for seed := first + worker; seed <= last && seen.count("failed") < maxFailures; seed += workers {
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
	qemusim.TLS, qemusim.Postcopy, qemusim.EarlyDevice, qemusim.UnknownConfig, qemusim.IgnoreShared,
	qemusim.UnknownSection, qemusim.UnknownCommand, qemusim.CompressedPages, qemusim.CompressedPackets, qemusim.NoEnd,
	"pinned", "odp", "staged", "relay", "written by RDMA", "relayed after placing", "resumed", "resumed several times",
	"resumed while relaying", "finished over TCP", "refused", "outcome unknown",
	"moved by QMP", "moved by libvirt", "moved to a QMP host from a bare one", "moved by postcopy",
	"taken back by QMP after the load", "resumed from postcopy", "split by postcopy",
}

func (w *world) traits() (traits []any) {
	r := w.source.Report()
	for _, b := range r.Blocks {
		traits = append(traits, string(b.Placement))
	}
	completed := w.source.err == nil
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
	return traits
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
