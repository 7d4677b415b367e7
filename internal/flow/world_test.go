package flow

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// This file is a sender, a link and a peer in virtual time. It shows the model's logic, and no speed.

const (
	ms      = time.Millisecond
	megabit = 1e6 / 8
)

// link is what one run meets.
type link struct {
	seed uint64
	// rates has one for each second, and the last holds from then on.
	rates []float64
	// The round trip is drawn anew every 50 ms, from delay up to delay plus jitter. From
	// the second second on, it is longer by reroute.
	delay, jitter, reroute time.Duration
	// cpuWait is the mean time that each batch, on its own, waits for a CPU of either host.
	cpuWait time.Duration
	// cross is the largest share of the rate that other traffic takes, which changes as often.
	cross float64
	// burst is what a shaper lets pass at once after a pause.
	burst float64

	// busy is how many threads of other programs always want a core.
	cores, busy int
	// slowness multiplies the cost of all work on the CPUs.
	slowness float64
	// onCPU means that the link is made by the host's one CPU, as software RDMA is.
	onCPU bool
	// peerRate is the most that the peer can store, or 0 for no limit.
	peerRate float64
	// peerSilent means that the peer's reports leave that time out.
	peerSilent bool
	// sockets means that the sender can tell what has yet to reach the peer's host, as on TCP.
	sockets bool
	// rings is the most that the sender can keep of what is not compressed, or 0 for no limit.
	rings int

	// data has the kinds of page in the stream, which take turns.
	data []pages
	size int
	// running means that the guest runs. Unless the stream is of a later pass, it is known how much is left.
	running, laterPass bool
}

// pages are a kind of content, by what each codec leaves of it.
type pages [Strong + 1]float64

var noise, programs, text = pages{1, 1, 1}, pages{1, 0.45, 0.3}, pages{1, 0.15, 0.08}

// The CPU seconds for a byte.
var packCost, unpackCost = pages{0, 1e-9, 3.5e-9}, pages{0, 0.4e-9, 1e-9}

const carryCost = 0.5e-9

func (l link) String() string {
	type plain link
	return fmt.Sprintf("%+v", plain(l))
}

// draw returns a number from 0 to 1 that holds for 50 ms.
func (l link) draw(purpose uint64, now Time) float64 {
	var generator rand.PCG
	generator.Seed(l.seed<<8|purpose, uint64(now/(50*ms)))
	return float64(generator.Uint64()) / math.MaxUint64
}

func (l link) rateAt(now Time) float64 {
	return l.rates[min(int(now/time.Second), len(l.rates)-1)] * (1 - l.cross*l.draw(1, now))
}

func (l link) roundTripAt(now Time) time.Duration {
	delay := l.delay + time.Duration(l.draw(2, now)*float64(l.jitter))
	if now > time.Second {
		delay += l.reroute
	}
	return delay
}

// policy is the model, or else one codec with a window that is always large enough.
type policy struct {
	fixed bool
	codec Stage
	// late is how long it waits before it begins.
	late time.Duration
}

// outcome is what a run has shown.
type outcome struct {
	took time.Duration
	wire int
	// waits has for how long each batch stood ahead of the link, and reads when QEMU was read.
	waits, reads []event
	limits       map[Limit]int
}

type event struct {
	at    Time
	wait  time.Duration
	bytes int
	do    func()
}

type world struct {
	link
	policy
	outcome
	model  *Model
	cpu    *CPU
	random *rand.Rand
	now    Time
	agenda []event // the soonest first

	read, acked, admitted int
	inRings, effort       int
	outgoing              int
	workers               int
	// When the reader, the link and the peer are next free, and the last acknowledgement arrives.
	readFree, linkFree, peerFree, ackDue Time
	tokens                               float64
	peerBusy                             float64
	linkIdle                             time.Duration
	sleeping                             bool
	load                                 Load
	loadAt                               Time
	used                                 time.Duration // since then
}

func (l link) run(p policy) outcome {
	w := &world{link: l, policy: p, model: New(0), cpu: NewCPU(l.cores), workers: max(2, l.cores/2), load: Load{Idle: 1}}
	w.limits, w.random = map[Limit]int{}, rand.New(rand.NewPCG(l.seed, 1))
	// A migration opens with a few bytes, which are acknowledged before the pages begin.
	w.now = l.roundTripAt(0)
	w.model.Acked(w.now, w.model.Sent(0, 100, 100), Ack{})
	w.readFree = w.now + p.late
	for w.pump(); w.acked < l.size; w.pump() {
		e := w.agenda[0]
		w.agenda = w.agenda[1:]
		w.now = e.at
		e.do()
	}
	w.took = w.now
	return w.outcome
}

func (w *world) at(when Time, do func()) {
	i := len(w.agenda)
	for i > 0 && w.agenda[i-1].at > when {
		i--
	}
	w.agenda = slices.Insert(w.agenda, i, event{at: when, do: do})
}

// ampleWindow never leaves the link idle.
func (l link) ampleWindow() int {
	return int(slices.Max(l.rates)*(2*(l.delay+l.jitter+l.reroute+l.cpuWait)+100*ms).Seconds()) + l.size/64
}

// pump starts as many batches as the reader, the window and the workers allow.
func (w *world) pump() {
	const probeSize = 24
	for w.read < w.size && !w.sleeping && w.workers > 0 {
		w.sampleLoad()
		if w.model.Goal.Paused = !w.running; !w.laterPass {
			w.model.Goal.Left = float64(w.size - w.read)
		}
		plan, wait := Plan{Window: w.ampleWindow(), Batch: w.size / 256, Effort: Unlimited}, time.Duration(0)
		if !w.fixed {
			plan, wait = w.model.Plan(), w.model.Read(w.now, 0)
			plan.Batch = min(plan.Batch, MaxBatch)
		}
		size := min(plan.Batch, w.size-w.read)
		if plan.ProbeWindow > 0 {
			size, plan.Window = min(size, probeSize), plan.ProbeWindow
		}
		if w.admitted > 0 && (w.admitted+size > plan.Window || w.effort >= plan.Effort || w.rings > 0 && w.inRings+size > w.rings) {
			return
		}
		if wait = max(min(wait, 10*ms), w.readFree-w.now); wait > 0 {
			w.sleeping = true
			w.at(w.now+wait, func() { w.sleeping = false })
			return
		}
		w.start(size)
	}
}

// takeLink returns when the link can begin with more work.
func (w *world) takeLink() Time {
	w.linkIdle += max(0, w.now-w.linkFree)
	return max(w.now, w.linkFree)
}

// onCore returns how long some CPU time takes, and counts it.
func (w *world) onCore(cpuSeconds float64) time.Duration {
	took := seconds(cpuSeconds * w.slowness)
	w.used += took
	if w.onCPU {
		w.linkFree = w.takeLink() + took
		return took
	}
	threads := w.busy + 1 + max(2, w.cores/2) - w.workers
	return time.Duration(float64(took) * max(1, float64(threads)/float64(w.cores)))
}

func (w *world) sampleLoad() {
	if !w.cpu.IsDue(w.now) {
		return
	}
	elapsed := w.now - w.loadAt
	w.load.Own += w.used
	if w.onCPU {
		w.load.Idle = w.linkIdle + max(0, w.now-w.linkFree)
	} else {
		w.load.Idle += max(0, time.Duration(w.cores-w.busy)*elapsed-w.used)
	}
	w.loadAt, w.used = w.now, 0
	w.cpu.Loaded(w.now, Load{Idle: w.load.Idle.Truncate(10*ms) + 1, Own: w.load.Own})
	w.limits[w.model.LimitedBy(w.now, w.cpu)]++
}

func (w *world) start(size int) {
	const turns = 8
	kind := w.data[w.read*turns/w.size%len(w.data)]
	w.read, w.admitted = w.read+size, w.admitted+size
	w.inRings, w.effort = w.inRings+size, w.effort+max(size, MinBatch)
	w.reads = append(w.reads, event{at: w.now, bytes: size})
	w.model.Read(w.now, size)
	w.readFree = w.now + w.onCore(carryCost*float64(size))

	outgoing := Unlimited
	if w.sockets {
		outgoing = w.outgoing
	}
	work := w.model.Choose(w.now, w.cpu, size, true, outgoing)
	if w.fixed {
		work.Codec = w.codec
	}
	if kind == noise { // a sample shows that
		work.Codec = Raw
	}
	wire, cost := int(math.Ceil(kind[work.Codec]*float64(size))), packCost[work.Codec]*float64(size)
	w.workers--
	w.at(w.now+w.onCore(cost), func() {
		w.workers++
		w.cpu.Worked(work.Codec, size, seconds(cost*w.slowness))
		w.model.Encoded(work, 1, size, 0, wire)
		if w.admitted += wire - size; work.Codec != Raw {
			w.inRings -= size
		}
		w.send(size, wire, work.Codec)
	})
}

// carry returns when the link has carried some bytes that it begins with at a time.
func (w *world) carry(at Time, bytes float64) Time {
	w.tokens = min(w.burst, w.tokens+w.rateAt(at)*(at-w.linkFree).Seconds())
	free := min(w.tokens, bytes)
	w.tokens -= free
	for bytes -= free; ; {
		rate, step := w.rateAt(at), 50*ms-at%(50*ms)
		if bytes <= rate*step.Seconds() {
			return at + seconds(bytes/rate)
		}
		at, bytes = at+step, bytes-rate*step.Seconds()
	}
}

// cpuWaits draws the waits of the four threads that a batch and its acknowledgement pass through.
func (w *world) cpuWaits() (sum time.Duration) {
	const threads = 4
	for range threads {
		sum += time.Duration(w.random.ExpFloat64() * float64(w.cpuWait) / threads)
	}
	return sum
}

func (w *world) send(size, wire int, codec Stage) {
	ticket, begins := w.model.Sent(w.now, size, wire), w.takeLink()
	w.wire += wire
	w.waits = append(w.waits, event{at: w.now, wait: begins - w.now})
	w.linkFree = w.carry(begins, float64(wire))
	w.outgoing += wire
	w.at(w.linkFree+w.roundTripAt(w.linkFree), func() { w.outgoing -= wire })

	var storing time.Duration
	if w.peerRate > 0 {
		storing = seconds(float64(size) * (1/w.peerRate + unpackCost[codec]))
	}
	idle := max(0, w.linkFree-w.peerFree)
	w.peerFree += idle + storing
	approach(&w.peerBusy, 0, idle, 20*ms)
	approach(&w.peerBusy, 1, storing, 20*ms)
	var ack Ack
	if !w.peerSilent {
		ack.PeerBusy = w.peerBusy
	}

	w.ackDue = max(w.ackDue, w.peerFree+w.roundTripAt(w.linkFree))
	w.at(w.ackDue+w.cpuWaits(), func() {
		w.model.Acked(w.now, ticket, ack)
		w.acked, w.admitted, w.effort = w.acked+size, w.admitted-wire, w.effort-max(size, MinBatch)
		if codec == Raw {
			w.inRings -= size
		}
	})
}
