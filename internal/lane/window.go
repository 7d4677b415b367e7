package lane

import "time"

const (
	// TightBatch is the size of batch that a tight window counts on.
	TightBatch = 128 << 10
	// minTight lets one batch cross while the last is being acknowledged.
	minTight = 2
	// headroom lets the window find out that the link could carry more.
	headroom = 1.25
)

// window is how many batches may await acknowledgement. A tight one is just large enough to
// fill the link, so that a new batch waits behind few others. That is the rate at which
// batches are acknowledged, times the least that one has ever taken.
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
	took := max(time.Since(b.queued), 1)
	if w.fastest == 0 || took < w.fastest {
		w.fastest = took
	}
	fills := float64(b.behind+1) * float64(w.fastest) / float64(took)
	w.size = min(max(int(headroom*fills)+1, minTight), maxQueued)
}
