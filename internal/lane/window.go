package lane

import "time"

const (
	// The least window lets one small batch cross while the last is being acknowledged.
	minWindow, maxWindow = 64 << 10, 32 << 20
	// Small batches would cost RDMA many wake-ups, so its least window is larger. But a queue that
	// outlasts the device's retries breaks the connection, so that is bounded by time too.
	rdmaWindow, rdmaWindowTime = 3 << 20, 50 * time.Millisecond
	// A tight window leaves a batch next to no time in the queue.
	tightWindow, tightBudget = 256 << 10, 250 * time.Microsecond
)

// window bounds the bytes that await acknowledgement, so that a batch waits for the link no
// longer than a budget. It goes by the time that batches take, less the least that any has taken.
type window struct {
	size, queued int
	batch        int // the size of batch that takes half of the budget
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

// conditions are what the link as a whole tells a window.
type conditions struct {
	budget time.Duration
	least  int // bytes in a window that is not tight
	most   int
	base   time.Duration // the round trip with nothing queued
	// rate is the link's bytes a second if it is the limit and pages shrink, and otherwise 0.
	rate float64
}

func newWindow() window { return window{size: minWindow, batch: minWindow / 2} }

// Tighten keeps the lane's queue as short as the link allows, from now on.
func (l *Lane) Tighten() {
	l.state.Update(func() { l.window.tight, l.window.size, l.window.batch = true, tightWindow, tightWindow/2 })
}

// fits has slack, since a batch of half the window comes out a little larger than that.
func (w *window) fits(weight int) bool { return w.queued == 0 || w.queued+weight <= w.size+w.size/8 }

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

// adapt takes the last of some batches that were acknowledged together, the time that it
// took, and their weight.
func (w *window) adapt(last flight, took time.Duration, weight int, c conditions) {
	if w.tight {
		c.budget, c.least = tightBudget+c.base/4, tightWindow
	}
	allowed := c.base + c.budget
	switch waited := took - c.base; {
	case waited > c.budget:
		w.size = min(w.size, int(float64(last.window)*float64(allowed)/float64(took)))
	case !last.filled:
	case waited <= c.budget/2: // it doubles in each round trip
		w.size += weight
	default:
		w.size += int(float64(weight) * float64(c.budget-waited) / float64(allowed))
	}
	// Pages that shrink well never fill the queue, so their batches say little of its right size.
	if c.rate > 0 {
		w.size = min(w.size, int(c.rate*allowed.Seconds()))
	}
	w.size = max(c.least, min(w.size, c.most))
	if !w.tight {
		w.batch = max(c.least, int(float64(w.size)*float64(c.budget)/float64(allowed))) / 2
	}
}
