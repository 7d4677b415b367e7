package flow

// ratios are bytes on the wire divided by bytes of QEMU's stream.
type ratios struct {
	// recent is that of the last few batches. It falls at once, since QEMU would soon be misled.
	recent float64

	// These are of pages that have come again and had changed.
	pass          int
	changed, wire int     // in this pass
	before        float64 // in the last pass that had enough of them, or 0
}

// minSampleBytes is how many bytes give a pass a ratio.
const minSampleBytes = 64 << 10

func newRatios() ratios { return ratios{recent: 1} }

func (r *ratios) note(size, wire int) {
	if size == 0 {
		return
	}
	const batchesToRise = 4
	ratio, weight := min(1, float64(wire)/float64(size)), min(1, float64(size)/MinBatch)
	if ratio > r.recent {
		weight /= batchesToRise
	}
	r.recent += (ratio - r.recent) * weight
}

// notePass takes a batch of size bytes, of which same were whole pages that had not changed.
func (r *ratios) notePass(pass, size, same, wire int) {
	if pass < 2 || size == 0 {
		return
	}
	if pass > r.pass && r.changed >= minSampleBytes {
		r.before, r.changed, r.wire = float64(r.wire)/float64(r.changed), 0, 0
	}
	r.pass = max(r.pass, pass)
	// Most pages that come again unchanged were written before their first turn, so a later
	// pass has few. They count a little, for a guest whose writes change nothing.
	r.changed += size - same + same/8
	r.wire += wire
}

// expected returns the ratio to count on for a last pass. The first pass says nothing about
// the pages that the guest keeps writing, so until some have come again, it is 1.
func (r *ratios) expected() float64 {
	worst := r.before
	if r.changed >= minSampleBytes {
		worst = max(worst, float64(r.wire)/float64(r.changed))
	}
	if worst == 0 {
		return 1
	}
	return min(1, worst)
}
