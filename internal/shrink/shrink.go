// Package shrink makes pages smaller for the wire. It knows nothing of when that pays.
//
//	pool.go     the workers that bound its threads
//	shrink.go   compression
//	zstd.go     the strong codec, by libzstd; a build without cgo has Go's
//	digest.go   the keyed digests of a page's parts
//	table.go    the digests of what the peer holds, within a budget
package shrink

import (
	"fmt"

	"github.com/minio/minlz"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Pack compresses head and the pieces, joined. The result is valid until the next call.
func (w *Worker) Pack(codec rdmaproto.Codec, head []byte, pieces [][]byte) []byte {
	w.input = append(w.input[:0], head...)
	for _, piece := range pieces {
		w.input = append(w.input, piece...)
	}
	if codec == rdmaproto.CodecMinLZ {
		w.output, _ = minlz.Encode(w.output[:cap(w.output)], w.input, minlz.LevelSuperFast) // no frame is too large for it
		return w.output
	}
	if w.strong == nil {
		w.strong = newZstdEncoder()
	}
	w.output = w.strong.encode(w.output, w.input)
	return w.output
}

// Promising says whether the pieces look as if they would compress. It reads 4 KiB of them,
// so data that is encrypted or compressed already costs next to nothing.
func Promising(pieces [][]byte) bool {
	const samples, sampleSize = 64, 64
	size := 0
	for _, piece := range pieces {
		size += len(piece)
	}
	stretch := size / samples
	if stretch < sampleSize {
		return true
	}
	var counts [256]int
	var passed, sampled, pairs int
	for i := range samples {
		// Each sample lies elsewhere in its stretch, so they do not all fall on one place of the pages.
		at := i*stretch + i*23%samples*stretch/samples
		for ; at-passed >= len(pieces[0]); pieces = pieces[1:] {
			passed += len(pieces[0])
		}
		rest := pieces[0][at-passed:]
		for _, b := range rest[:min(sampleSize, len(rest))] {
			pairs += counts[b]
			counts[b]++
			sampled++
		}
	}
	// In noise, one pair of bytes in 256 is equal. A quarter more is about 7.8 bits a byte.
	return 256*pairs > sampled*sampled/2*5/4
}

// Unpack fills into, which must be exactly the size of what was packed. It allocates nothing
// by the word of the data. It may use the spare capacity of into.
func Unpack(codec rdmaproto.Codec, into, packed []byte) (err error) {
	var size int
	switch codec {
	case rdmaproto.CodecMinLZ:
		if size, err = minlz.DecodedLen(packed); err == nil && size == len(into) {
			_, err = minlz.Decode(into, packed)
		}
	case rdmaproto.CodecZstd:
		size, err = decodeZstd(into, packed)
	default:
		return fmt.Errorf("codec %d is unknown", codec)
	}
	if err == nil && size != len(into) {
		err = fmt.Errorf("it has %d bytes, and claims %d", size, len(into))
	}
	return err
}
