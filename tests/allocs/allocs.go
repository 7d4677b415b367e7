// Package allocs lets a fuzz test show that no length field chooses an allocation.
package allocs

import (
	"runtime/metrics"
	"testing"
)

// Bound fails the test if decode allocates out of proportion to the size of its
// input. It may call decode again: the count is the whole process's, and the
// runtime adds to it in lumps, so a figure counts only if it repeats.
func Bound(t *testing.T, inputSize int, decode func()) {
	t.Helper()
	const fixed, perByte, tries = 64 << 10, 256, 4
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	total := func() uint64 {
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	var used uint64
	for range tries {
		before := total()
		decode()
		if used = total() - before; used <= fixed+perByte*uint64(inputSize) {
			return
		}
	}
	t.Fatalf("%d bytes of input have caused %d bytes of allocation", inputSize, used)
}
