package flow

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const seeds = 300 // of each kind of link

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// between draws evenly on a logarithmic scale.
func between(r *rand.Rand, least, most float64) float64 {
	return least * math.Pow(most/least, r.Float64())
}

// randomLink returns a steady link, with a guest that would take it about four seconds as it is.
func randomLink(seed uint64) (link, *rand.Rand) {
	r := rand.New(rand.NewPCG(seed, 0))
	rate := between(r, 8, 2500) * megabit
	l := link{
		seed: seed, rates: []float64{rate}, delay: seconds(between(r, 50e-6, 0.06)), burst: pick(r, 0, 128<<10, rate*0.003),
		cores: pick(r, 2, 2, 4, 16), slowness: between(r, 0.7, 3), size: int(4 * rate), sockets: seed%2 == 0,
		data: pick(r, [][]pages{{noise}, {programs}, {text}, {programs, noise}, {text, noise, programs}}...),
	}
	return l, r
}

// kinds change a steady link. The model must not be slower than the best fixed codec with an
// ample window would be, if that began a little later and had a guest so many times as large.
var kinds = []struct {
	name     string
	change   func(*link, *rand.Rand)
	handicap float64
}{
	{"steady", func(*link, *rand.Rand) {}, 1.1},
	{"jitter", func(l *link, r *rand.Rand) { l.jitter = seconds(between(r, 0.005, 0.06)) }, 1.15},
	{"cross traffic", func(l *link, r *rand.Rand) { l.cross = 0.9 * r.Float64() }, 1.1},
	{"steps", func(l *link, r *rand.Rand) {
		for range 3 {
			l.rates = append(l.rates, l.rates[0]*between(r, 0.1, 4))
		}
	}, 1.25},
	{"a dip", func(l *link, _ *rand.Rand) { l.rates = []float64{l.rates[0], 8 * megabit, l.rates[0]} }, 1.25},
	{"a longer route", func(l *link, r *rand.Rand) { l.reroute = seconds(between(r, 0.01, 0.1)) }, 1.15},
	// A fixed codec takes the guests' CPU time, and the model does not.
	{"starved CPUs", func(l *link, r *rand.Rand) { l.busy = l.cores * pick(r, 1, 2) }, 1.6},
	{"waits for a CPU", func(l *link, r *rand.Rand) { l.cpuWait = seconds(between(r, 0.002, 0.04)) }, 1.25},
	{"a backlog that fills the rings", func(l *link, r *rand.Rand) {
		l.delay, l.cpuWait, l.rings = ms/5, seconds(between(r, 0.002, 0.008)), int(l.rates[0]*between(r, 0.1, 0.3))
	}, 1.25},
	{"a link on the CPU", func(l *link, r *rand.Rand) {
		l.onCPU, l.cores, l.burst, l.delay = true, 1, 0, ms/5
		l.slowness = between(r, 0.1, 1) / (carryCost * l.rates[0])
		l.size /= 2
	}, 1.25},
	{"a slow peer", func(l *link, r *rand.Rand) { l.peerRate = l.rates[0] * between(r, 0.5, 5) }, 1.3},
}

// best returns the time of the best fixed codec, for a guest that is larger by a factor.
func (l link) best(factor float64) time.Duration {
	l.size = int(float64(l.size) * factor)
	best := l.run(policy{fixed: true, late: l.startUp()}).took
	// Nothing tells the model how much of a link on the CPU goes by the byte, so it never compresses there.
	for codec := Fast; codec <= Strong && !l.onCPU && !l.running; codec++ {
		best = min(best, l.run(policy{fixed: true, codec: codec, late: l.startUp()}).took)
	}
	return best
}

// startUp is the time that a model may lose while it finds a link's rate.
func (l link) startUp() time.Duration {
	return 100*ms + 8*(l.delay+l.jitter+l.reroute+l.cpuWait) + seconds(l.burst/l.rates[0])
}

// eachLink fails if the model is slower on any link of any kind than the best fixed choice with its
// handicap. Where the rate changes, the model has to find it a second time.
func eachLink(t *testing.T, prepare func(*link)) {
	for _, kind := range kinds {
		t.Run(kind.name, func(t *testing.T) {
			failures := 0
			for seed := uint64(0); seed < seeds && failures < 3; seed++ {
				l, r := randomLink(seed)
				kind.change(&l, r)
				prepare(&l)
				if took, best := l.run(policy{}).took, l.best(kind.handicap); took > best+l.startUp()*min(1, time.Duration(len(l.rates)-1)) {
					failures++
					t.Errorf("it takes %v, and the best fixed codec with its handicap %v: %v", took, best, l)
				}
			}
		})
	}
}

func TestNoFixedChoiceIsMuchFaster(t *testing.T) { eachLink(t, func(*link) {}) }

// A later pass gets short queues throughout. With noise, nothing else slows it down.
func TestAShortQueueStillFillsTheLink(t *testing.T) {
	eachLink(t, func(l *link) { l.running, l.laterPass, l.data = true, true, []pages{noise} })
}

// shortWait is the longest that a batch may wait while QEMU could stop the guest.
func (l link) shortWait(rate float64) time.Duration {
	return DefaultDowntime/nearShare*3/2 + l.delay/2 + seconds((MinWindow+l.burst)/rate)
}

// QEMU may stop the guest in the last part of the pass. The queue must be short by then, and the
// stream no faster than pages that do not shrink would go.
func TestQEMUIsNotMisledNearTheEnd(t *testing.T) {
	failures := 0
	for seed := range uint64(4 * seeds) {
		l, _ := randomLink(seed)
		// A burst that is a large part of QEMU's period misleads it without a proxy too.
		l.running, l.burst = true, min(l.burst, l.rates[0]*qemuPeriod.Seconds()/4)
		o, rate := l.run(policy{}), l.rates[0]
		var faults []string
		for _, w := range o.waits {
			if w.at > o.took-l.delay-200*ms && w.wait > l.shortWait(rate) {
				faults = append(faults, fmt.Sprintf("at %v, a batch waits for %v", w.at, w.wait))
			}
		}
		left, from, inPeriod := l.size, 0, 0
		measured := make([]int, len(o.reads))
		for i, read := range o.reads {
			left, inPeriod = left-read.bytes, inPeriod+read.bytes
			for ; o.reads[from].at <= read.at-qemuPeriod; from++ {
				inPeriod -= o.reads[from].bytes
			}
			// QEMU goes by a period that has just ended, or that ended up to a whole one ago.
			measured[i] = inPeriod
			// On the slowest links, one batch or a shaper's burst is a large part of a period.
			stops := float64(left) <= float64(max(inPeriod, measured[from]))/qemuPeriod.Seconds()*DefaultDowntime.Seconds()
			if downtime := seconds(float64(left) / rate); stops && downtime > DefaultDowntime*3/2+seconds(4*(2*MinWindow+l.burst)/rate) {
				faults = append(faults, fmt.Sprintf("at %v, QEMU would stop the guest with %v left", read.at, downtime))
			}
		}
		if faults != nil {
			if failures++; failures <= 5 {
				t.Errorf("%s, of %v: %v", faults[0], o.took, l)
			}
		}
	}
}

func TestTheQueueFollowsALinkThatSlowsDown(t *testing.T) {
	for seed := range uint64(seeds) {
		l, r := randomLink(seed)
		slower := max(8*megabit, l.rates[0]/between(r, 2, 10))
		l.rates, l.running, l.data = []float64{l.rates[0], slower}, true, []pages{noise}
		l.size = int(l.rates[0] + 4*slower)
		o := l.run(policy{})
		if last := o.waits[len(o.waits)-2]; last.wait > l.shortWait(slower) {
			t.Fatalf("at %v, a batch waits for %v: %v", last.at, last.wait, l)
		}
	}
}

func TestAPeerThatIsTheLimitGetsPagesAsTheyAre(t *testing.T) {
	l := link{rates: []float64{25_000 * megabit}, delay: ms / 10, cores: 32, slowness: 1, peerRate: 800e6, data: []pages{programs}, size: 2000 << 20}
	if took, raw := l.run(policy{}).took, l.run(policy{fixed: true}).took; took > raw+raw/10 {
		t.Errorf("it takes %v, and the pages as they are %v", took, raw)
	}
}

// A peer does not report the time that it needs to receive, or its waits for a CPU.
func TestBatchesThatWaitBehindTheLinkAreNoBacklog(t *testing.T) {
	for seed := range uint64(seeds / 10) {
		l, r := randomLink(seed)
		l.rates, l.delay, l.burst, l.slowness = []float64{25_000 * megabit}, ms/10, 0, 1
		l.sockets, l.peerSilent, l.peerRate = true, true, between(r, 700e6, 1500e6)
		l.data, l.size = []pages{programs}, 2000<<20
		if took, raw := l.run(policy{}).took, l.run(policy{fixed: true}).took; took > raw+raw/10 {
			t.Fatalf("it takes %v, and the pages as they are %v: %v", took, raw, l)
		}
	}
}

// Reads that are held to the link's rate must not hide that the link has become faster.
func TestAHeldStreamFindsTheLinkFasterAgain(t *testing.T) {
	for seed := range uint64(seeds) {
		l, r := randomLink(seed)
		l.rates, l.running, l.data = []float64{8 * megabit, between(r, 100, 1000) * megabit}, true, []pages{text}
		l.size = int(l.rates[1] * 0.3)
		l.size += 10 << 20
		if took, raw := l.run(policy{}).took, l.run(policy{fixed: true}).took; took > raw+300*ms+3*l.startUp() {
			t.Fatalf("it takes %v, and the pages as they are %v: %v", took, raw, l)
		}
	}
}

// Their batches are small at first, and too few of them would never show the link's rate.
func TestPagesThatAllButVanishFillALongLink(t *testing.T) {
	for seed := range uint64(seeds) {
		l, r := randomLink(seed)
		l.rates, l.delay = []float64{between(r, 20, 200) * megabit}, seconds(between(r, 0.01, 0.1))
		l.burst, l.cores, l.data = 0, 16, []pages{{1, 0.03, 0.025}}
		l.size = int(100 * l.rates[0])
		if took, best := l.run(policy{}).took, l.best(1.25); took > best {
			t.Fatalf("it takes %v, and the best fixed codec with its handicap %v: %v", took, best, l)
		}
	}
}

func TestTheLimitIsNamed(t *testing.T) {
	steady := link{rates: []float64{200 * megabit}, delay: ms, cores: 2, slowness: 1, data: []pages{programs}, size: 200 << 20}
	for name, c := range map[string]struct {
		change func(*link)
		want   Limit
	}{
		"a slow link":               {func(*link) {}, ByLink},
		"one beside busy processes": {func(l *link) { l.busy = 2 }, ByLink},
		"one that holds reads back": {func(l *link) { l.running, l.size = true, 60<<20 }, ByLink},
		"a link on the CPU":         {func(l *link) { l.onCPU, l.cores, l.slowness = true, 1, 50 }, ByHost},
		"a slow peer":               {func(l *link) { l.peerRate = 10e6 }, ByPeer},
		"a slow reader":             {func(l *link) { l.slowness = 400 }, BySender},
	} {
		l := steady
		c.change(&l)
		limits, samples := l.run(policy{}).limits, 0
		for _, n := range limits {
			samples += n
		}
		if limits[c.want] < samples*3/4 {
			t.Errorf("%s: the limits are %v, and should be %v", name, limits, c.want)
		}
	}
}

func TestALastPassIsCountedOnToShrinkOnlyAsChangedPagesDo(t *testing.T) {
	const mib = 1 << 20
	var r ratios
	for _, step := range []struct {
		name                   string
		pass, size, same, wire int
		want                   float64
	}{
		{"the first pass says nothing", 1, 100 * mib, 0, 10 * mib, 1},
		{"pages that had not changed hardly count", 2, 16 * mib, 8 * mib, 3 * mib, 1. / 3},
		{"a better pass is not believed at once", 3, 10 * mib, 0, mib, 1. / 3},
		{"a second one is", 4, 10 * mib, 0, mib, 0.1},
		{"a worse one counts at once", 5, mib, 0, mib, 1},
	} {
		if r.notePass(step.pass, step.size, step.same, step.wire); math.Abs(r.expected()-step.want) > 0.01 {
			t.Errorf("%s: the ratio is %.2f", step.name, r.expected())
		}
	}
}

// One batch at a time never queues. A guest may still converge only by its changed parts.
func TestDigestsAreTakenOnceTheLinkIsMostlyBusy(t *testing.T) {
	for took, want := range map[time.Duration]bool{2 * ms: false, 9 * ms: true} {
		m, now := New(0), ms
		m.Acked(now, m.Sent(0, 100, 100), Ack{})
		for ; now < time.Second; now += 10 * ms {
			m.Acked(now+took, m.Sent(now, MinBatch, MinBatch), Ack{})
		}
		if got := m.Choose(now, NewCPU(2), MinBatch, true, Unlimited).Digest; got != want {
			t.Errorf("if a batch takes %v of each 10 ms, digests are taken: %t", took, got)
		}
	}
}

func TestBatchesGrowOnlyWhileTheCPUsAreTheLimitAndQEMUCannotStop(t *testing.T) {
	const rate = 20e6
	batch := func(idle, left float64) int {
		m, cpu := New(0), NewCPU(2)
		m.path.rate, m.Goal.Left, cpu.idle, cpu.carrying = rate, left, idle, 1
		m.Choose(0, cpu, MinBatch, true, Unlimited)
		return m.Plan().Batch
	}
	if spare, exhausted := batch(1, 10*rate), batch(0, 10*rate); exhausted != 2*spare {
		t.Errorf("far from the end, a batch has %d bytes with a spare CPU and %d without", spare, exhausted)
	}
	if spare, exhausted := batch(1, rate/2), batch(0, rate/2); exhausted != spare {
		t.Errorf("near the end, a batch has %d bytes with a spare CPU and %d without", spare, exhausted)
	}
}

func TestALittleCPUTimeDoesNotBuyAWholeBatch(t *testing.T) {
	const size = 1 << 20
	for _, c := range []struct {
		cores float64
		want  Stage
	}{{0.005, Raw}, {0.02, Fast}, {0.1, Strong}} {
		cpu := NewCPU(1)
		cpu.allowance = c.cores
		if got := cpu.allowed(time.Second, size); got != c.want {
			t.Errorf("%v cores allow codec %d, not %d", c.cores, got, c.want)
		}
	}
}

func TestOnlyAProbeWaitsForTheQueueToDrain(t *testing.T) {
	m := New(0)
	before := m.Plan()
	m.Acked(2*roundTripLife, m.Sent(2*roundTripLife-ms, MinBatch, MinBatch), Ack{})
	plan := m.Plan()
	if before.ProbeWindow != 0 || plan.ProbeWindow == 0 || plan.ProbeWindow >= MinBatch || plan.Batch < MinBatch || plan.Window < MinWindow {
		t.Errorf("the plan is %+v", plan)
	}
}

// One small batch that has waited out an outage gives a rate of a few bytes a second.
func TestAnOutageDoesNotStopTheReads(t *testing.T) {
	m, now := New(0), ms
	m.Acked(now, m.Sent(0, 100, 100), Ack{})
	large, small := m.Sent(now, 16*MinBatch, 2*MinBatch), m.Sent(now, 100, 100)
	m.Encoded(Work{}, 1, 16*MinBatch, 0, 2*MinBatch)
	now += 30 * time.Second
	m.Acked(now, small, Ack{})
	m.Acked(now, large, Ack{})
	if rate := m.Plan().ReadRate; rate == 0 || rate > 100 {
		t.Fatalf("the outage has left the reads a rate of %v", rate)
	}
	back := now
	for range 100 {
		now += m.Read(now, MinBatch)
		m.Acked(now+ms, m.Sent(now, MinBatch, MinBatch), Ack{})
		now += ms
	}
	if now-back > 10*time.Second {
		t.Errorf("100 batches have taken %v on a link that needs 1 ms for each", now-back)
	}
}
