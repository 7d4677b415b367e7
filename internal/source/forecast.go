package source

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

// sample is how a migration stands at one moment.
type sample struct {
	at   time.Time
	pass int
	// sent counts pages with data and all that is relayed, and zeros the other pages.
	sent, zeros uint64
	dirtyRate   uint64
	// settled means that the guest dirties no more memory here: it is stopped, or in postcopy.
	settled bool
	// outage means that nothing could be sent since the last sample, which says nothing about the guest.
	outage bool
}

// forecast tells from a series of samples whether a migration will end, and when. It has no clock.
type forecast struct {
	last          sample
	speed, weight float64 // a decaying sum of bytes a second, and of the weights in it

	passBegan sample
	// These are of the last pass that has ended.
	passSize uint64
	passTime time.Duration

	smallest    uint64
	improved    sample // when the smallest pass ended
	outrunSince time.Time
}

func (f *forecast) note(s sample) {
	last := f.last
	f.last = s
	elapsed := s.at.Sub(last.at)
	switch {
	case last.at.IsZero():
		f.passBegan = s
		return
	case s.outage:
		f.passBegan.at = f.passBegan.at.Add(elapsed)
		f.improved, f.outrunSince = s, time.Time{}
		return
	case elapsed <= 0:
		return
	}
	kept := math.Exp(-elapsed.Seconds() / speedMemory.Seconds())
	f.speed = f.speed*kept + (1-kept)*float64(s.sent-last.sent+s.zeros-last.zeros)/elapsed.Seconds()
	f.weight = f.weight*kept + 1 - kept

	if passes := s.pass - f.passBegan.pass; passes > 0 && f.passBegan.pass > 0 {
		f.passSize = (s.sent - f.passBegan.sent) / uint64(passes)
		f.passTime = s.at.Sub(f.passBegan.at) / time.Duration(passes)
		if f.smallest == 0 || float64(f.passSize) <= improvement*float64(f.smallest) {
			f.smallest, f.improved = max(f.passSize, 1), s
		}
	}
	if s.pass > f.passBegan.pass {
		f.passBegan = s
	}
	if s.dirtyRate == 0 || float64(s.dirtyRate) < improvement*f.rate() {
		f.outrunSince = time.Time{}
	} else if f.outrunSince.IsZero() {
		f.outrunSince = s.at
	}
}

// rate returns the bytes of guest memory that are sent in a second.
func (f *forecast) rate() float64 {
	if f.weight == 0 {
		return 0
	}
	return f.speed / f.weight
}

func (f *forecast) converging() bool {
	now := f.last
	stalled := f.smallest > 0 && now.pass-f.improved.pass >= stallPasses && now.at.Sub(f.improved.at) >= stallTime
	outrun := !f.outrunSince.IsZero() && now.at.Sub(f.outrunSince) >= outrunTime
	return now.settled || !stalled && !outrun
}

// leftOfPass guesses what is left where QEMU does not say: this pass is like the last.
func (f *forecast) leftOfPass() uint64 {
	return f.passSize - min(f.passSize, f.last.sent-f.passBegan.sent)
}

// timeLeft takes what is left of this pass, and returns false if no time can be told.
func (f *forecast) timeLeft(remaining uint64) (time.Duration, bool) {
	const tooFar = 1000 * time.Hour
	left, rate, dirty := float64(remaining), f.rate(), float64(f.last.dirtyRate)
	if !f.last.settled && dirty < improvement*rate { // each pass then sends what was dirtied during the one before
		left += dirty * f.last.at.Sub(f.passBegan.at).Seconds()
		rate -= dirty
	}
	if !f.converging() || f.last.outage || left >= rate*tooFar.Seconds() {
		return 0, false
	}
	return time.Duration(left / rate * float64(time.Second)), true
}
