package flow

import "time"

const (
	// minEpoch is the least time over which a rate is taken. A shaper lets shorter bursts pass at any rate.
	minEpoch = 20 * time.Millisecond
	// The rate follows a change within rateMemory. The other averages are for people, and are steadier.
	rateMemory, steadyMemory = 60 * time.Millisecond, 300 * time.Millisecond
	// bunchMemory outlasts the gaps between the swings of a link that jitters.
	bunchMemory = 2 * time.Second
	// roundTripLife is how long the round trip holds without a new look.
	roundTripLife = 2 * time.Second
	// growth is what counts as more than the noise in a rate, as in BBR.
	growth = 1.25
	// maxProbe is so few bytes that their time on the link is about the round trip.
	maxProbe = 4 << 10
	// maxGain lets the rate rise as fast as TCP's slow start.
	maxGain = 2
	// fullShare is the part of an epoch for which a link must have work to show its rate.
	fullShare = 0.8
	// limitShare is the part of recent time from which the link counts as the limit, even if it has never been full.
	limitShare = 0.5
)

// Ticket is a batch on its way.
type Ticket struct {
	sentAt Time
	// size is what it had in QEMU's stream, and bytes what it has on the wire.
	size, bytes int
	// inFlight is its own bytes, and those ahead of it that had yet to cross. Batches that were sent since
	// the last acknowledgement are not ahead of it: each has its own lane, so they reach the link in any order.
	inFlight int
	// queued means that more was on its way than the path holds, so the sender did not limit it.
	queued bool
	// probe means that it is small, and that the queue was left to drain ahead of it.
	probe bool
}

// Ack is what is known of a batch once it is acknowledged.
type Ack struct {
	// PeerBusy is the share of its time that the peer needs to apply batches.
	PeerBusy float64
	// Capped means that either side's cap has held the batch back.
	Capped bool
	// Replayed means that it has waited for a new connection, so its time says nothing of the link.
	Replayed bool
}

// path estimates a link from its acknowledgements, one epoch at a time.
//
// Delay alone never lowers the rate or the window, since jitter is not a queue. An epoch in which
// the sender left the link idle can only raise the rate, so that a faster link is always found.
type path struct {
	rate float64
	// gain is how much faster than it has shown a link may be taken to be, if it had time to spare.
	// That grows for as long as the link keeps up, and is 1 once it has been full.
	gain float64
	// inFlight is the bytes that await acknowledgement, and leftByAck what that was at lastAck.
	inFlight, leftByAck int
	lastAck             Time
	epoch               epoch

	// filled means that the link has been the limit. It has last shown its rate at filledAt.
	filled   bool
	filledAt Time
	// bestRate is the most that an epoch has ever delivered.
	bestRate float64
	// rising counts down the epochs after one in which the rate has grown.
	rising int

	// roundTrip is the least time that a batch takes. It is 0 before the first.
	roundTrip time.Duration
	probedAt  Time
	// peakRate is the highest since then, and draining means that the next probe is due.
	peakRate float64
	draining bool

	// surplus is the bytes that were acknowledged sooner than the rate explains, and bunch its
	// recent peak. Acknowledgements come in a bunch after they were held up, so the window needs that much more.
	surplus, bunch float64
	// scatter is the mean of the bytes by which single batches are ahead of the rate. Where they wait
	// for a CPU and not for each other, they come in no bunch, and only this shows that.
	scatter float64

	// These are averages of what the epochs have shown.
	busy, peerBusy, capped, streamRate float64
}

// epoch sums the acknowledgements since it began. The last three are weighted by bytes.
type epoch struct {
	began                    Time
	size, bytes              float64
	busy                     time.Duration
	queued, peerBusy, capped float64
}

func newPath(now Time) path {
	return path{rate: MinWindow / maxQueue.Seconds(), gain: maxGain, epoch: epoch{began: now}, lastAck: now, probedAt: now, filledAt: now}
}

func (p *path) bytesIn(d time.Duration) int     { return int(min(p.rate*d.Seconds(), Unlimited)) }
func (p *path) timeFor(bytes int) time.Duration { return seconds(float64(bytes) / p.rate) }

// heldUp returns how many bytes may be on their way without waiting for the link.
func (p *path) heldUp() int {
	// Waits at random give a scatter of about a sixth of the window. So this lets the window double.
	const gain = 6 * maxGain
	return int(max(p.bunch, gain*p.scatter))
}

// window returns the bytes that fill the path and a queue.
func (p *path) window(queue time.Duration, jitter int) int {
	if p.rising > 0 { // TCP doubles its own window in each round trip
		queue += p.roundTrip
	}
	crossing, queued := p.bytesIn(p.roundTrip)+jitter, p.bytesIn(queue)
	// Only whole batches fit. Where the queue is the lesser part, the window needs room for one more to grow.
	spare := min(max(0, crossing-queued/4), MinBatch)
	return min(max(MinWindow, crossing+queued+spare), Unlimited)
}

// drained returns an amount in flight that leaves no queue, even if the round trip is a little too long.
func (p *path) drained() int { return p.bytesIn(p.roundTrip*3/4) + maxProbe }

func (p *path) sent(now Time, size, bytes, jitter int) Ticket {
	t := Ticket{sentAt: now, size: size, bytes: bytes, probe: p.draining && bytes < maxProbe && p.inFlight <= p.drained()}
	if t.probe {
		p.draining, p.probedAt, p.peakRate = false, now, 0
	}
	p.inFlight += bytes
	t.inFlight = bytes + max(0, p.leftByAck-p.bytesIn(now-p.lastAck))
	t.queued = p.inFlight >= p.bytesIn(p.roundTrip)+jitter+MinBatch
	return t
}

func (p *path) acked(now Time, t Ticket, ack Ack) {
	took, bytes := max(now-t.sentAt, 1), float64(t.bytes)
	p.inFlight -= t.bytes
	if ack.Replayed {
		p.lastAck, p.leftByAck, p.epoch = now, p.inFlight, epoch{began: now}
		return
	}
	if p.roundTrip == 0 || took < p.roundTrip || t.probe {
		p.roundTrip = took
	}

	gap := now - p.lastAck
	p.surplus = max(0, p.surplus+bytes-growth*p.rate*gap.Seconds())
	approach(&p.bunch, 0, gap, bunchMemory)
	p.bunch = max(p.bunch, min(p.surplus, float64(p.bytesIn(maxQueue))))
	if t.bytes >= MinBatch/2 { // a small one may pass the others on its own lane
		approach(&p.scatter, float64(max(0, t.inFlight-p.bytesIn(took))), gap, rateMemory)
	}

	e := &p.epoch
	e.bytes += bytes
	e.size += float64(t.size)
	e.busy += min(gap, took-p.roundTrip)
	e.peerBusy += ack.PeerBusy * bytes
	if ack.Capped {
		e.capped += bytes
	}
	// No jitter explains a wait of twice the longest queue, whatever the rate is taken to be.
	if t.queued || took > p.roundTrip+2*maxQueue && t.bytes >= MinBatch/8 {
		e.queued += bytes
	}
	p.lastAck, p.leftByAck = now, p.inFlight

	// A link that is far faster than its estimate shows that sooner.
	outgrown := e.bytes >= float64(max(16*MinWindow, p.bytesIn(4*minEpoch)))
	if elapsed := now - e.began; elapsed >= p.roundTrip && (elapsed >= minEpoch || outgrown) {
		p.endEpoch(now, elapsed)
	}
}

func (p *path) endEpoch(now Time, elapsed time.Duration) {
	e := p.epoch
	p.epoch = epoch{began: now}
	busy := e.busy.Seconds() / elapsed.Seconds()
	full := busy >= fullShare && e.queued >= e.bytes/2
	delivered := e.bytes / elapsed.Seconds()
	sample := delivered / max(busy, 1/p.gain)
	if full {
		sample = delivered / busy
	}

	p.bestRate = max(p.bestRate, delivered)
	p.rising = max(0, p.rising-1)
	if sample > growth*p.rate {
		const plateau = 3 // epochs, as in BBR's start-up
		p.rising = plateau
	}
	switch {
	case full && p.gain == 1:
		approach(&p.rate, sample, elapsed, rateMemory)
	case full: // what it replaces was a guess
		p.rate, p.gain, p.surplus = sample, 1, 0
	case delivered*headroom > p.rate:
		p.rate, p.gain, p.surplus = max(p.rate, sample), min(p.gain*headroom, maxGain), 0
	}
	if full {
		p.filledAt, p.peakRate = now, max(p.peakRate, p.rate)
	}

	// A path that has become longer looks like a slower link until its round trip is measured anew.
	p.draining = p.draining || now-p.probedAt > roundTripLife || p.rate < p.peakRate/2

	approach(&p.busy, busy, elapsed, steadyMemory)
	p.filled = p.filled || full || p.busy >= limitShare
	approach(&p.capped, e.capped/e.bytes, e.busy, steadyMemory)
	approach(&p.streamRate, e.size/elapsed.Seconds(), elapsed, rateMemory)
	approach(&p.peerBusy, e.peerBusy/e.bytes, elapsed, rateMemory)
}

// isFresh says whether the link has shown its rate within the last few epochs.
func (p *path) isFresh(now Time) bool { return now-p.filledAt < 10*max(minEpoch, p.roundTrip) }

// busyShare returns the share of recent time in which batches have waited for the link.
func (p *path) busyShare(now Time) float64 {
	switch {
	case now-p.lastAck < p.roundTrip+steadyMemory:
		return p.busy
	case p.inFlight >= MinBatch:
		return 1
	}
	return 0
}
