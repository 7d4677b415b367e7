//go:build !cgo

package shrink

import (
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

type zstdEncoder struct{ *zstd.Encoder }

func newZstdEncoder() *zstdEncoder {
	// Only a wrong option can fail.
	e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1),
		zstd.WithEncoderCRC(false), zstd.WithWindowSize(rdmaproto.MaxPacked/2))
	return &zstdEncoder{e}
}

// encode returns data as one frame, in the memory of dst.
func (e *zstdEncoder) encode(dst, data []byte) []byte { return e.EncodeAll(data, dst[:0]) }

var zstdDecoder = sync.OnceValue(func() *zstd.Decoder {
	// Only a wrong option can fail. The decoder starts no goroutine, and needs no Close.
	d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true),
		zstd.WithDecoderMaxMemory(rdmaproto.MaxPacked), zstd.WithDecoderMaxWindow(rdmaproto.MaxPacked))
	return d
})

// decodeZstd returns the size of what the frame holds, which is in into if it fits.
func decodeZstd(into, frame []byte) (int, error) {
	decoded, err := zstdDecoder().DecodeAll(frame, into[:0])
	if len(decoded) > 0 && len(decoded) == len(into) && &decoded[0] != &into[0] {
		copy(into, decoded)
	}
	return len(decoded), err
}
