// Package flow decides how a migration uses its link: how much is on its way, in what batches,
// how fast QEMU is read, and how much work a batch is worth. It has no I/O, locks or clock.
//
//	path.go       the link's rate, round trip and jitter, from acknowledgements
//	cpu.go        the CPU time that shrinking may take, and what each stage costs
//	ratio.go      how well pages shrink, and how well a last pass can be counted on to
//	flow.go       the plan that follows from those
//	forecast.go   whether the migration will end, and when
//
// Rates are in bytes a second.
package flow

import (
	"cmp"
	"math"
	"time"
)

// Time counts from any fixed moment.
type Time = time.Duration

const (
	// MinWindow lets one batch cross while the last is being acknowledged.
	MinWindow = 2 * MinBatch
	// MinBatch is where the cost of a batch begins to count beside that of its bytes.
	MinBatch = 32 << 10
	// MaxBatch is the most that a batch should have. The peer hears no heartbeat while its WRITEs cross.
	MaxBatch = 1 << 20
	// Unlimited is a window or a batch that the model does not bound.
	Unlimited = math.MaxInt32

	// DefaultDowntime is QEMU's downtime-limit.
	DefaultDowntime = 300 * time.Millisecond
	// qemuPeriod is the time over which QEMU measures the rate at which its sockets drain.
	qemuPeriod = 100 * time.Millisecond

	// QEMU takes what is queued for sent. So the queue gets a small share of the downtime limit,
	// and a larger one while QEMU has too much left to stop the guest.
	nearShare, farShare = 16, 4
	// minQueue covers a thread's wait for a CPU, and ampleQueue several such waits.
	minQueue, ampleQueue = 4 * time.Millisecond, 20 * time.Millisecond
	// maxQueue is far below the half second after which an RDMA device gives a connection up.
	maxQueue = 100 * time.Millisecond
	// maxHold bounds the wait of a read. A stall looks like a very slow link, and only more batches can correct that.
	maxHold = time.Second
	// In postcopy, a page that the guest waits for comes behind the queue.
	postcopyQueue, postcopyWindow = 250 * time.Microsecond, 256 << 10

	// headroom is by how much a rate may exceed its estimate, so that a faster link shows.
	headroom = 1.125
	// These are shares of the peer's time, which leave out what it needs to receive. A busy one is the
	// limit, one that is hard pressed gets no strong compression, and an overloaded one perhaps none.
	busyPeer, hardPressedPeer, overloadedPeer = 0.6, 0.8, 0.95
)

// codecs has the terms on which each is used.
var codecs = [...]struct {
	// gain is about what share of a batch it saves beyond the codec before it.
	gain float64
	// margin is the share of the usual backlog that it leaves to cover a wait for a CPU.
	margin float64
}{
	Fast:   {gain: 1. / 2, margin: 1. / 4},
	Strong: {gain: 1. / 8, margin: 1},
}

// Phase is how far a migration is.
type Phase uint8

// The phases.
const (
	Precopy  Phase = iota
	Stopped        // QEMU has stopped the guest, and has no more to decide
	Postcopy       // the guest waits for single pages
)

// Goal is what the migration asks of the link.
type Goal struct {
	Phase    Phase
	Downtime time.Duration
	// Left is the least that QEMU has yet to send. After the first pass that is unknown, and 0.
	Left float64
	// Paused means that no page will come again.
	Paused bool
	// Capped means that the proxy keeps to QEMU's cap, which ends when the guest is stopped.
	Capped bool
	// Senders is how many goroutines fill batches.
	Senders int
	// Memory, if set, bounds the window, since what is compressed is kept outside the rings.
	Memory int
}

// Limit is what holds a migration back.
type Limit uint8

// The limits.
const (
	BySender Limit = iota // the link has time to spare
	ByLink
	ByCap
	ByHost // the link is as slow as this host's CPUs
	ByPeer
)

// Plan is what holds for the next batch.
type Plan struct {
	// Window bounds the bytes that await acknowledgement, on all connections together.
	Window int
	// Batch is how many bytes of QEMU's stream a batch should have.
	Batch int
	// Effort bounds the [Effort] of one sender's batches that await acknowledgement. Pages that
	// are zero or shrink well weigh next to nothing in the window, and still take the peer's time.
	Effort int
	// ReadRate bounds the reading of QEMU's stream. It is 0 for no bound.
	ReadRate float64
	// ProbeWindow, if set, asks for an empty batch ahead of the next, to measure the round trip.
	// It is the window for that one, and lets the queue drain.
	ProbeWindow int
}

// Effort returns the peer's work for some bytes of data and of zero pages, in bytes of data. It may have to read a zero page.
func Effort(data, zero int) int {
	const zeroDiscount = 8
	return data + zero/zeroDiscount
}

// Model is one migration's link.
type Model struct {
	Goal Goal
	// Least and Most bound the codec, as the operator has chosen.
	Least, Most Stage

	path   path
	ratios ratios
	// exhausted is what the CPUs were at the last choice of work.
	exhausted bool

	// unpaid is the bytes that were read ahead of the safe rate, as of readAt.
	unpaid float64
	readAt Time
	heldAt Time // when a read last had to wait
}

// New returns the model of a link of which nothing is known.
func New(now Time) *Model {
	return &Model{Goal: Goal{Downtime: DefaultDowntime, Senders: 1}, Most: Strong, path: newPath(now), ratios: newRatios(), heldAt: -time.Hour}
}

// Plan returns the plan.
func (m *Model) Plan() Plan {
	plan := m.planForLink()
	plan.Window = min(plan.Window, cmp.Or(m.Goal.Memory, Unlimited))
	plan.Effort = m.effort(plan.Window)
	return plan
}

// planForLink leaves out what the sender's memory and the peer's time allow.
func (m *Model) planForLink() Plan {
	p, queue := &m.path, m.queue()
	switch m.Goal.Phase {
	case Stopped:
		return Plan{Window: Unlimited, Batch: Unlimited}
	case Postcopy:
		return Plan{Window: max(postcopyWindow, p.bytesIn(p.roundTrip+p.roundTrip/4+postcopyQueue)), Batch: postcopyWindow / 2}
	}
	plan := Plan{Window: p.window(max(queue, p.roundTrip/4), m.jitter()), Batch: m.batch(), ReadRate: m.readRate()}
	if p.draining {
		plan.ProbeWindow = p.drained()
	}
	return plan
}

// batch returns a size at which the queue has several. Each sender holds one more that is being
// filled, and QEMU takes that for sent too. Where that does no harm and the CPUs are the limit,
// fewer batches cost less.
func (m *Model) batch() int {
	const leastQueued = 2
	queued, batches := m.path.bytesIn(m.queue()), max(leastQueued, m.Goal.Senders)
	if m.exhausted && m.isFar() {
		return max(MinBatch, (queued+m.jitter())/batches)
	}
	return max(MinBatch, max(queued, m.jitter())/(2*batches))
}

// effort returns room for twice the window, and for a short queue at the peer. Where a long queue does no
// harm, it adds a round trip of the peer's work, or pages that take few bytes would leave a long link idle.
func (m *Model) effort(window int) int {
	const peersRate, peersQueue = 512 << 20, 32 * time.Millisecond
	allowed := peersQueue
	if m.Goal.Phase == Stopped || m.Goal.Phase == Precopy && (m.Goal.Paused || m.isFar()) {
		allowed += m.queue() + min(m.path.roundTrip, maxHold)
	}
	return int(min(2*float64(window)+peersRate*allowed.Seconds(), Unlimited))
}

// isFar says whether QEMU has far too much left to stop the guest.
func (m *Model) isFar() bool { return m.harmlessRate()*m.ratios.recent > 2*m.path.rate }

// harmlessRate is the rate up to which QEMU has too much left to stop the guest. QEMU takes one
// period to measure a rate, and goes by that throughout the next.
func (m *Model) harmlessRate() float64 {
	return m.Goal.Left / (m.Goal.Downtime + 2*qemuPeriod).Seconds()
}

// queue returns for how long a batch may wait for the link.
func (m *Model) queue() time.Duration {
	queue := m.Goal.Downtime / nearShare
	switch {
	case m.Goal.Paused && !m.Goal.Capped:
		queue = maxQueue
	case m.isFar():
		queue = m.Goal.Downtime / farShare
	}
	return min(max(queue, minQueue), maxQueue)
}

// jitter returns the bytes that the window needs because delays vary by more than its queue covers.
func (m *Model) jitter() int {
	p := &m.path
	return min(max(0, p.heldUp()-p.bytesIn(min(m.queue(), ampleQueue))), p.bytesIn(m.Goal.Downtime/farShare))
}

// readRate keeps the downtime within the limit. QEMU stops the guest once what is left would
// cross in that time, at the rate of its last period. If the pages of that period shrink better than
// the last pass will, the rate is too high. So they are read no faster than that pass will be.
func (m *Model) readRate() float64 {
	switch {
	case m.Goal.Paused:
		return 0
	case m.Least > Raw && !m.path.filled: // who asks for compression is not made to fill a fast link
		return 0
	case m.ratios.recent*headroom >= m.ratios.expected() && m.harmlessRate() < maxGain*m.path.rate: // the window is bound enough
		return 0
	}
	return m.safeRate()
}

// safeRate is the most at which QEMU either cannot stop the guest, or is right to.
func (m *Model) safeRate() float64 {
	return max(m.harmlessRate(), headroom*m.path.rate/m.ratios.expected())
}

// Read takes n bytes that were read from QEMU, which may be none. It returns how long the next read is to wait.
func (m *Model) Read(now Time, n int) time.Duration {
	rate, elapsed := m.safeRate(), now-m.readAt
	m.readAt = now
	// What a late timer has lost is made up for.
	m.unpaid = max(m.unpaid-rate*elapsed.Seconds(), -rate*minQueue.Seconds()) + float64(n)
	if m.Plan().ReadRate == 0 {
		// A window that fills at once is still in QEMU's period if the bound begins now.
		m.unpaid = min(m.unpaid, rate*qemuPeriod.Seconds()/2)
		return 0
	}
	m.unpaid = min(m.unpaid, rate*maxHold.Seconds())
	if m.unpaid <= 0 {
		return 0
	}
	m.heldAt = now
	return seconds(m.unpaid / rate)
}

func (m *Model) isHeld(now Time) bool { return now-m.heldAt < qemuPeriod }

// Work is what is to be done to a batch.
type Work struct {
	Digest bool
	Codec  Stage
	// Probe means that the batch goes whole, to fill the link. Its digests are still taken.
	Probe bool
}

// Choose returns the work for a batch of size bytes. outgoing is how many bytes the sockets hold
// that have not reached the peer's host, or Unlimited on a fabric that cannot tell.
func (m *Model) Choose(now Time, cpu *CPU, size int, hasPages bool, outgoing int) Work {
	p := &m.path
	m.exhausted = cpu.isExhausted()
	// Digests do not follow the backlog, since a page that goes without loses those that it has.
	work := Work{Digest: hasPages && !m.Goal.Paused && (m.Least > Raw || p.filled && cpu.canDigest(p.rate))}
	switch {
	case m.Goal.Phase == Precopy && m.isHeld(now) && !p.isFresh(now):
		// Held reads never fill the link, so it would not show that it has become faster.
		work.Probe = true
	case m.Goal.Phase == Stopped && !hasPages && p.roundTrip > minQueue:
		// The devices' state meets a connection that has been idle, on which bytes cost round trips.
		work.Codec = m.Most
	case p.bestRate == 0: // nothing is known of the link yet
		work.Codec = m.Least
	default:
		work.Codec = m.codec(now, cpu, size, outgoing)
	}
	return work
}

// codec returns the strongest that this host has the CPU time for, that the peer can undo, and that
// keeps the link full. If compression falls behind, the backlog shrinks and the next batches take
// less. So each spare CPU second goes into fewer bytes, and none into an idle link.
func (m *Model) codec(now Time, cpu *CPU, size, outgoing int) Stage {
	p, codec := &m.path, min(m.Most, cpu.allowed(now, size))
	// A peer is spared the fast codec only if the link has been seen to carry as many pages without.
	if p.peerBusy >= overloadedPeer && p.streamRate <= p.bestRate*headroom {
		codec = Raw
	} else if p.peerBusy >= hardPressedPeer {
		codec = min(codec, Fast)
	}
	for codec > Raw && !m.isHeld(now) && !m.keepsUp(codec, cpu.time(codec, size), size, outgoing) {
		codec--
	}
	return max(codec, m.Least)
}

// keepsUp says whether a codec that takes some time for a batch saves the link more than that,
// or else the link has other work meanwhile.
func (m *Model) keepsUp(codec Stage, takes time.Duration, size, outgoing int) bool {
	p, terms := &m.path, codecs[codec]
	backlog := p.timeFor(p.inFlight) - p.roundTrip
	// Batches whose acknowledgements are only held up are no backlog.
	usual := min(ampleQueue/3+p.timeFor(p.heldUp()), m.queue()/2+p.timeFor(m.jitter()))
	// If the sockets are nearly empty, the batches wait for a CPU of either host, and not for the link.
	if p.timeFor(outgoing) < max(takes, usual/2) {
		backlog = 0
	}
	return takes.Seconds() < terms.gain*p.timeFor(size).Seconds() ||
		backlog >= takes && backlog.Seconds() >= terms.margin*usual.Seconds()
}

// Encoded takes the result of some work. Of the batch's size, same bytes were whole pages that had not changed.
func (m *Model) Encoded(work Work, pass, size, same, wire int) {
	if !work.Probe {
		m.ratios.note(size, wire)
		m.ratios.notePass(pass, size, same, wire)
	}
}

// Sent takes a batch of size bytes that waits for nothing but the link and its caps.
func (m *Model) Sent(now Time, size, wire int) Ticket {
	return m.path.sent(now, size, wire, m.jitter())
}

// Acked takes a batch that the peer has applied.
func (m *Model) Acked(now Time, t Ticket, ack Ack) { m.path.acked(now, t, ack) }

// LimitedBy returns what has held the migration back of late.
func (m *Model) LimitedBy(now Time, cpu *CPU) Limit {
	p := &m.path
	switch {
	case p.busyShare(now) < limitShare && !m.isHeld(now):
		return BySender
	case p.capped > 0.5:
		return ByCap
	case p.peerBusy >= busyPeer:
		return ByPeer
	case cpu.isExhausted():
		return ByHost
	}
	return ByLink
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// approach moves an average towards a sample that has lasted for a time. Older samples fade over memory.
func approach(average *float64, sample float64, lasted, memory time.Duration) {
	*average = sample + (*average-sample)*math.Exp(-lasted.Seconds()/memory.Seconds())
}
