package lane

import "time"

const (
	// minEpoch is the least time over which a rate is taken.
	minEpoch = 10 * time.Millisecond
	// memory is about how long the meter takes to follow a link that has changed.
	memory = 200 * time.Millisecond
	// evening is the time that evens out the turns which threads take on a busy host.
	evening = 60 * time.Millisecond
	// A link that has work for this share of the time is the limit, unless the peer is busy.
	saturation = 0.8
	// These are percentages of the peer's time.
	busy, overwhelmed = 60, 90
)

// roundTrip is the least time that a batch takes.
//
// If batches stay late although the windows are least, either the path has become longer or
// even those windows make a queue. A pause tells which: after it, no queue of ours is left.
// A larger window may outlast the pause, and so never leads to one.
type roundTrip struct {
	base      time.Duration
	lateSince time.Time
	probeAt   time.Time // the first batch from then on sets base anew
}

// note takes a batch that was on its way from one time to another.
func (r *roundTrip) note(from, to time.Time, leastWindow bool, budget time.Duration) {
	const patience, maxPause = time.Second, 250 * time.Millisecond
	took := max(to.Sub(from), 1)
	if r.base == 0 || took < r.base || !r.probeAt.IsZero() && !from.Before(r.probeAt) {
		r.base, r.probeAt = took, time.Time{}
	}
	switch {
	case took <= r.base+budget || !leastWindow || !r.probeAt.IsZero():
		r.lateSince = time.Time{}
	case r.lateSince.IsZero():
		r.lateSince = to
	case to.Sub(r.lateSince) > patience:
		r.probeAt = to.Add(min(took, maxPause))
	}
}

// meter finds out from the acknowledgements how fast the link is, and whether it is the limit.
type meter struct {
	// fastEnough returns the rate beyond which the CPUs could not compress.
	fastEnough func() float64

	rate float64 // bytes a second
	// These are taken over a time that evens out how a peer falls behind and catches up.
	recentRate, peerBusy float64
	// plainRate is recentRate when pages last went as they were, and the link was full.
	plainRate float64
	saturated bool      // it has been seen to be the limit
	fastUntil time.Time // it has lately been seen not to be, in a way that compression cannot help
	// For how long it has been taken for slow, and for how long it has since looked otherwise.
	trust, doubt time.Duration

	carrying time.Duration // for how long, in all, batches have waited for the link

	// The present epoch.
	began, lastAck    time.Time
	bytes             int
	working           time.Duration
	reports, reported int // how often the peer has said how busy it is, and the sum of that
}

// slow says whether fewer bytes would make the migration faster. A link that has room just
// because pages shrink well is still slow.
func (m *meter) slow(now time.Time) bool { return m.saturated && now.After(m.fastUntil) }

// note takes the last of some batches that were acknowledged together, and their weight.
func (m *meter) note(last flight, weight int, base time.Duration, peerBusy uint8, r *ratios, now time.Time) {
	const trifle = 4 << 10
	if m.began.IsZero() || m.bytes < trifle && last.since.After(m.lastAck) { // the link has been idle
		m.began, m.bytes, m.working = last.since.Add(base), 0, 0
	}
	m.bytes += weight
	if !last.asked {
		return
	}
	from := last.since.Add(base)
	if m.lastAck.After(from) {
		from = m.lastAck
	}
	m.working += max(0, now.Sub(from))
	m.carrying += max(0, now.Sub(from))
	m.lastAck = now
	m.reports++
	m.reported += int(peerBusy)
	if elapsed := now.Sub(m.began); elapsed >= max(minEpoch, 2*base) && m.bytes >= trifle {
		m.endEpoch(elapsed, r, now)
	}
}

func (m *meter) endEpoch(elapsed time.Duration, r *ratios, now time.Time) {
	rate := float64(m.bytes) / elapsed.Seconds()
	full := m.working.Seconds() >= saturation*elapsed.Seconds()
	weight := min(1, elapsed.Seconds()/evening.Seconds())
	if m.rate == 0 {
		weight = 1
	}
	m.recentRate += (rate - m.recentRate) * weight
	m.peerBusy += (float64(m.reported)/float64(m.reports) - m.peerBusy) * weight
	m.began, m.bytes, m.working = now, 0, 0
	m.reports, m.reported = 0, 0
	if full && !r.shrinking() {
		m.plainRate = m.recentRate
	}
	if m.recentRate >= m.fastEnough() || full && m.isHindered(r) {
		m.doubt += elapsed
	} else {
		m.doubt = 0
	}
	// A peer that catches up looks like a fast link for a moment. So the longer the link has been
	// slow, the longer the doubt must last.
	if m.doubt > m.trust/4 {
		m.fastUntil, m.trust = now.Add(memory), 0
	} else if m.slow(now) {
		m.trust = min(m.trust+elapsed, 3*memory)
	}
	switch limit := full && m.peerBusy < busy; {
	case limit && !m.saturated:
		m.rate, m.saturated = rate, true
	case limit || rate > m.rate: // one epoch counts for half at most, since it may be an outage
		m.rate += (rate - m.rate) * min(0.5, elapsed.Seconds()/memory.Seconds())
	}
}

// isHindered says whether it is the hosts that keep batches waiting. A peer that is busy with plain
// pages would only get busier. And if smaller pages move no faster than plain ones did, they lack CPU time.
func (m *meter) isHindered(r *ratios) bool {
	if r.shrinking() {
		return m.recentRate/r.recent < m.plainRate
	}
	return m.peerBusy >= busy
}

// ratios are bytes on the wire divided by bytes of QEMU's stream.
type ratios struct {
	recent float64 // of the last few MiB; 0 before the first

	// These are of pages that have come again and had changed.
	pass          int
	changed, wire int     // in this pass
	before        float64 // in the last pass that had enough of them, or 0
}

// enoughToJudge is how many bytes give a pass a ratio.
const enoughToJudge = 64 << 10

// note takes a batch of size bytes, of which same were whole pages that had not changed.
func (r *ratios) note(pass, size, same, wire int) {
	const reach = 2 << 20
	if size == 0 {
		return
	}
	if r.recent == 0 {
		r.recent = 1
	}
	r.recent += (min(1, float64(wire)/float64(size)) - r.recent) * min(1, float64(size)/reach)
	if pass < 2 {
		return
	}
	if pass > r.pass && r.changed >= enoughToJudge {
		r.before, r.changed, r.wire = float64(r.wire)/float64(r.changed), 0, 0
	}
	// Most pages that come again unchanged were written before their first turn, so a later
	// pass has few. They count a little, for a guest whose writes change nothing.
	r.pass, r.changed, r.wire = max(r.pass, pass), r.changed+size-same+same/8, r.wire+wire
}

func (r *ratios) shrinking() bool { return r.recent > 0 && r.recent < 0.9 }

// expected returns the ratio to count on for a last pass. The first pass says nothing about
// the pages that the guest keeps writing, so until some have come again, it is 1.
func (r *ratios) expected() float64 {
	worst := r.before
	if r.changed >= enoughToJudge {
		worst = max(worst, float64(r.wire)/float64(r.changed))
	}
	if worst == 0 {
		return 1
	}
	return min(1, worst)
}
