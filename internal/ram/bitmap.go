package ram

import (
	"math/bits"
	"sync/atomic"
)

// bitmap has one bit for each page. Different goroutines may work on different bits.
type bitmap []atomic.Uint64

func (b bitmap) set(first, end uint64) {
	eachWord(first, end, func(index, mask uint64) { b[index].Or(mask) })
}

func (b bitmap) unset(first, end uint64) {
	eachWord(first, end, func(index, mask uint64) { b[index].And(^mask) })
}

// eachWord calls visit for each word that has bits in [first, end), with their mask.
func eachWord(first, end uint64, visit func(index, mask uint64)) {
	for first < end {
		count := min(64-first%64, end-first)
		visit(first/64, ^uint64(0)>>(64-count)<<(first%64))
		first += count
	}
}

// nextRun returns the first set bits in [first, end) that adjoin within one word. If there
// are none, both results are end.
func (b bitmap) nextRun(first, end uint64) (start, stop uint64) {
	for ; first < end; first += 64 - first%64 {
		if word := b[first/64].Load() >> (first % 64); word != 0 {
			skipped := bits.TrailingZeros64(word)
			start = first + uint64(skipped)
			return min(start, end), min(start+uint64(bits.TrailingZeros64(^(word>>skipped))), end)
		}
	}
	return end, end
}
