package lane

import "time"

const (
	// The least window lets one small batch cross while the last is being acknowledged.
	minWindow, maxWindow = 64 << 10, 32 << 20
	// A tight window leaves a batch next to no time in the queue.
	tightWindow, tightBudget = 256 << 10, 250 * time.Microsecond
	// reroutedAfter is how long the least window must be too slow for that to be the path's doing.
	reroutedAfter = time.Second
)

// window bounds the bytes that await acknowledgement, so that a batch waits for the link no
// longer than a budget. It goes by the time that batches take, less the least that any has taken.
type window struct {
	size, queued int
	base         time.Duration // the round trip with nothing queued
	lateSince    time.Time     // from when batches were late although the window was least
	tight        bool
	padding      int // bytes that are to be sent just to keep the connection warm
}

// flight is what the window knows of a queued batch. The lane's lock guards it.
type flight struct {
	weight int  // bytes on the wire
	window int  // the window's size when the batch was admitted
	filled bool // the window was at least half used then

	due, encoded bool
	since        time.Time // from when it was both
	ready        bool      // it has waited out the caps too
	asked        bool      // the peer answers it at once
}

// Tighten keeps the lane's queue as short as the link allows, from now on.
func (l *Lane) Tighten() {
	l.state.Update(func() { l.window.tight, l.window.size = true, tightWindow })
}

func (w *window) fits(weight int) bool { return w.queued == 0 || w.queued+weight <= w.size }

func (w *window) admit(weight int) flight {
	w.queued += weight
	return flight{weight: weight, window: w.size, filled: w.queued >= w.size/2}
}

// askEvery returns after how many bytes to ask for an acknowledgement. On a slow link they
// cost little, and each choice of compression rests on them.
func (w *window) askEvery(slow bool) int {
	if slow || w.tight {
		return minWindow / 16
	}
	return w.size / 8
}

// adapt takes the last of some batches that were acknowledged together, and their weight.
func (w *window) adapt(last flight, weight int, budget time.Duration, now time.Time) {
	if !last.asked {
		return
	}
	least, took := minWindow, max(now.Sub(last.since), 1)
	if w.tight {
		least, budget = tightWindow, tightBudget+w.base/4
	}
	if w.base == 0 || took < w.base {
		w.base = took
	}
	waited := took - w.base
	if waited <= budget || last.window > least {
		w.lateSince = time.Time{}
	}
	switch {
	case waited <= budget && last.filled: // with nothing queued, it doubles in each round trip
		w.size = min(w.size+int(float64(weight)*float64(budget-waited)/float64(budget)), maxWindow)
	case waited <= budget:
	case last.window > least:
		w.size = max(least, min(w.size, int(float64(last.window)*float64(w.base+budget)/float64(took))))
	case w.lateSince.IsZero():
		w.lateSince = now
	case now.Sub(w.lateSince) > reroutedAfter:
		w.base, w.lateSince = took, time.Time{}
	}
}
