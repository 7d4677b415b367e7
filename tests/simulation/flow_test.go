package simulation

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// TestTheLinksCatchABrokenFlow builds the tests of package flow with one of its rules taken out.
func TestTheLinksCatchABrokenFlow(t *testing.T) {
	const (
		plan  = "internal/flow/flow.go"
		path  = "internal/flow/path.go"
		cpu   = "internal/flow/cpu.go"
		ratio = "internal/flow/ratio.go"
	)
	const (
		speed  = "TestNoFixedChoiceIsMuchFaster"
		fills  = "TestAShortQueueStillFillsTheLink"
		misled = "TestQEMUIsNotMisledNearTheEnd"
		held   = "TestAHeldStreamFindsTheLinkFasterAgain"
		named  = "TestTheLimitIsNamed"
	)
	for i, m := range []struct{ without, file, old, new, test string }{
		{"the bound on reads", plan, ", ReadRate: m.readRate()", "", misled},
		{"the short queue near the end", plan, "queue := m.Goal.Downtime / nearShare", "queue := m.Goal.Downtime / farShare", misled},
		{"the age of QEMU's rate", plan, "m.Goal.Downtime + 2*qemuPeriod", "m.Goal.Downtime + qemuPeriod", misled},
		{"the reads from before the bound", plan, "min(m.unpaid, rate*qemuPeriod.Seconds()/2)", "0", misled},
		{"the effort that crosses a long path", plan, "m.queue() + min(m.path.roundTrip, maxHold)", "0", "TestPagesThatAllButVanishFillALongLink"},
		{"the probe of a held link", plan, "m.isHeld(now) && !p.isFresh(now)", "false", held},
		{"room for jitter", plan, "p.roundTrip/4), m.jitter())", "p.roundTrip/4), 0)", fills},
		{"room for waits for a CPU", path, "gain*p.scatter", "0*gain*p.scatter", fills},
		{"the new look at the round trip", path, "p.roundTrip || t.probe {", "p.roundTrip {", fills},
		{"the rule that an idle link lowers nothing", path, "busy >= fullShare && e.queued >= e.bytes/2", "busy > 0", speed},
		{"the probing upward", path, "case delivered*headroom > p.rate:", "case false:", held},
		{"the gentle start of that", path, "min(p.gain*headroom, maxGain)", "4*maxGain", misled},
		{"a rate that can fall", path, "approach(&p.rate, sample, elapsed, rateMemory)", "p.rate = max(p.rate, sample)", "TestTheQueueFollowsALinkThatSlowsDown"},
		{"the look at the backlog", plan, "!m.isHeld(now) && !m.keepsUp(", "false && !m.keepsUp(", speed},
		{"the look at the sockets", plan, "p.timeFor(outgoing) < max(takes, usual/2)", "false", "TestBatchesThatWaitBehindTheLinkAreNoBacklog"},
		{"the bound on a read's wait", plan, "rate*maxHold.Seconds()", "math.Inf(1)", "TestAnOutageDoesNotStopTheReads"},
		{"the bound on CPU time", plan, "min(m.Most, cpu.allowed(now, size))", "m.Most", speed},
		{"the share that is always to be had", cpu, "ownShare*c.cores-c.carrying, ", "", speed},
		{"the use of idle time", cpu, "used+idle-reserve", "used*0-reserve", speed},
		{"the care for an overloaded peer", plan, "p.peerBusy >= overloadedPeer &&", "false &&", "TestAPeerThatIsTheLimitGetsPagesAsTheyAre"},
		{"the host as a limit", plan, "case cpu.isExhausted():", "case false:", named},
		{"the caution in the first pass", ratio, "\t\treturn 1\n", "\t\treturn r.recent\n", misled},
	} {
		t.Run(m.without, func(t *testing.T) {
			if i > 0 {
				lab.Long(t)
			}
			if output := runIn(t, "../../internal/flow", m.test, m.file, m.old, m.new); !strings.Contains(output, "--- FAIL: "+m.test) {
				t.Fatalf("the test does not fail:\n%.3000s", output)
			}
		})
	}
}
