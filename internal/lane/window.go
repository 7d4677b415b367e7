package lane

import "time"

const (
	// TightBatch is the size of batch that a tight window counts on.
	TightBatch = 128 << 10
	// minTight lets one batch cross while the last is being acknowledged.
	minTight = 2
	// jitter is a delay that does not show a queue.
	jitter = 500 * time.Microsecond
)

// window is how many batches may await acknowledgement. A tight one is just large enough to
// fill the link, so that a new batch waits behind few others. It grows while batches are
// acknowledged as fast as ever, and shrinks when they take longer, which shows a queue.
type window struct {
	size    int
	tight   bool
	fastest time.Duration
}

// Tighten keeps the lane's queue as short as the link allows, from now on.
func (l *Lane) Tighten() { l.state.Update(func() { l.window = window{size: minTight, tight: true} }) }

// askEvery returns after how many batches to ask for an acknowledgement.
func (w *window) askEvery() uint64 {
	if w.tight {
		return 1
	}
	return maxQueued / 4
}

// adapt takes a batch that has just been acknowledged. A small one says nothing of the link's rate.
func (w *window) adapt(b *Batch) {
	if b.queued.IsZero() || b.size < TightBatch/2 {
		return
	}
	took := time.Since(b.queued)
	if w.fastest == 0 || took < w.fastest {
		w.fastest = took
	}
	if took > w.fastest+w.fastest/4+jitter {
		w.size = max(w.size-1, minTight)
	} else {
		w.size = min(w.size+1, maxQueued)
	}
}
