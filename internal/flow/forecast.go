package flow

import (
	"math"
	"time"
)

const (
	// A pass counts as progress if it is this share of the smallest one so far, or less.
	improvement = 0.9
	// A migration is not converging once it has made no such progress in this long, and in that many passes.
	stallTime, stallPasses = 3 * time.Second, 2
	// A large guest's passes take minutes. There it is enough that it dirties memory as fast as that is sent, for this long.
	outrunTime = 10 * time.Second
	// speedMemory is the time over which the speed is averaged.
	speedMemory = 2 * time.Second
)

// Sample is how a migration stands at one moment.
type Sample struct {
	At   time.Time
	Pass int
	// Sent counts pages with data and all that is relayed, and Zeros the other pages.
	Sent, Zeros uint64
	// DirtyRate is 0 where QEMU does not say.
	DirtyRate uint64
	// Downtime is the limit, or 0 if that is not known.
	Downtime time.Duration
	// Settled means that the guest dirties no more memory here: it is stopped, or in postcopy.
	Settled bool
	// Outage means that nothing could be sent since the last sample, which says nothing about the guest.
	Outage bool
}

// Forecast tells from a series of samples whether a migration will end, and when.
type Forecast struct {
	last          Sample
	speed, weight float64 // a decaying sum of bytes a second, and of the weights in it

	passBegan Sample
	// These are of the last pass that has ended.
	passSize uint64
	passTime time.Duration
	// dirtied is the rate at which the guest wrote what that pass has sent, during the one before.
	dirtied uint64

	smallest    uint64
	improved    Sample // when the smallest pass ended
	outrunSince time.Time
	// raisedIn is the pass in which the downtime limit was last raised so far that it may be enough, or 0.
	raisedIn int
}

// Note takes the next sample.
func (f *Forecast) Note(s Sample) {
	last := f.last
	f.last = s
	elapsed := s.At.Sub(last.At)
	switch {
	case last.At.IsZero():
		f.passBegan = s
		return
	case last.Downtime > 0 && s.Downtime > last.Downtime && s.Downtime >= f.passTime/2:
		f.improved, f.outrunSince, f.raisedIn = s, time.Time{}, s.Pass
		return
	case s.Outage:
		f.passBegan.At = f.passBegan.At.Add(elapsed)
		f.improved, f.outrunSince = s, time.Time{}
		return
	case elapsed <= 0:
		return
	}
	kept := math.Exp(-elapsed.Seconds() / speedMemory.Seconds())
	f.speed = f.speed*kept + (1-kept)*float64(s.Sent-last.Sent+s.Zeros-last.Zeros)/elapsed.Seconds()
	f.weight = f.weight*kept + 1 - kept

	if passes := s.Pass - f.passBegan.Pass; passes > 0 && f.passBegan.Pass > 0 {
		f.passSize = (s.Sent - f.passBegan.Sent) / uint64(passes)
		if f.passTime > 0 {
			f.dirtied = uint64(float64(f.passSize) / f.passTime.Seconds())
		}
		f.passTime = s.At.Sub(f.passBegan.At) / time.Duration(passes)
		if f.smallest == 0 || float64(f.passSize) <= improvement*float64(f.smallest) {
			f.smallest, f.improved = max(f.passSize, 1), s
		}
	}
	if s.Pass > f.passBegan.Pass {
		f.passBegan = s
	}
	if dirty := f.DirtyRate(); dirty == 0 || float64(dirty) < improvement*f.rate() {
		f.outrunSince = time.Time{}
	} else if f.outrunSince.IsZero() {
		f.outrunSince = s.At
	}
}

// DirtyRate returns QEMU's own figure, or else what the passes show. It is 0 while neither is known.
func (f *Forecast) DirtyRate() uint64 {
	if f.last.DirtyRate > 0 {
		return f.last.DirtyRate
	}
	return f.dirtied
}

// rate returns the bytes of guest memory that are sent in a second.
func (f *Forecast) rate() float64 {
	if f.weight == 0 {
		return 0
	}
	return f.speed / f.weight
}

// NeededDowntime returns a limit under which the migration would end: a little more than a whole
// pass takes, and than the limit that has not been enough.
func (f *Forecast) NeededDowntime() time.Duration {
	const step = 100 * time.Millisecond
	least := max(f.passTime, f.last.Downtime)
	return (least + least/4 + step).Truncate(step)
}

// Converging says whether the migration can be expected to end as it is.
func (f *Forecast) Converging() bool {
	now := f.last
	stalled := f.smallest > 0 && now.Pass-f.improved.Pass >= stallPasses && now.At.Sub(f.improved.At) >= stallTime
	outrun := !f.outrunSince.IsZero() && now.At.Sub(f.outrunSince) >= outrunTime
	// QEMU learns only at the end of a pass that the rest fits into a higher limit.
	untried := f.raisedIn > 0 && now.Pass-f.raisedIn < stallPasses
	return now.Settled || untried || !stalled && !outrun
}

// LeftOfPass guesses what is left where QEMU does not say: this pass is like the last.
func (f *Forecast) LeftOfPass() uint64 {
	return f.passSize - min(f.passSize, f.last.Sent-f.passBegan.Sent)
}

// TimeLeft takes what is left of this pass, and returns false if no time can be told.
func (f *Forecast) TimeLeft(remaining uint64) (time.Duration, bool) {
	const tooFar = 1000 * time.Hour
	left, rate, dirty := float64(remaining), f.rate(), float64(f.DirtyRate())
	if !f.last.Settled && dirty < improvement*rate { // each pass then sends what was dirtied during the one before
		left += dirty * f.last.At.Sub(f.passBegan.At).Seconds()
		rate -= dirty
	}
	if !f.Converging() || f.last.Outage || left >= rate*tooFar.Seconds() {
		return 0, false
	}
	return time.Duration(left / rate * float64(time.Second)), true
}
