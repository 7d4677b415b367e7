//go:build cgo

package shrink

// #cgo LDFLAGS: -lzstd
// #include <zstd.h>
import "C"

import (
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"sync"
	"unsafe"
)

// zstdEncoder is libzstd's, which needs less CPU time than Go's for as few bytes.
type zstdEncoder struct{ context *C.ZSTD_CCtx }

func newZstdEncoder() *zstdEncoder {
	e := &zstdEncoder{C.ZSTD_createCCtx()}
	runtime.AddCleanup(e, func(context *C.ZSTD_CCtx) { C.ZSTD_freeCCtx(context) }, e.context)
	return e
}

// encode returns data as one frame, in the memory of dst. Without memory for the library, it returns data as it is.
func (e *zstdEncoder) encode(dst, data []byte) []byte {
	const level = 1
	defer runtime.KeepAlive(e)
	dst = slices.Grow(dst[:0], int(C.ZSTD_compressBound(C.size_t(len(data)))))
	if e.context == nil {
		return append(dst, data...)
	}
	size := C.ZSTD_compressCCtx(e.context, address(dst), C.size_t(cap(dst)), address(data), C.size_t(len(data)), level)
	if C.ZSTD_isError(size) != 0 {
		return append(dst, data...)
	}
	return dst[:size]
}

type zstdDecoder struct{ context *C.ZSTD_DCtx }

var spareDecoders = sync.Pool{New: func() any {
	d := &zstdDecoder{C.ZSTD_createDCtx()}
	runtime.AddCleanup(d, func(context *C.ZSTD_DCtx) { C.ZSTD_freeDCtx(context) }, d.context)
	return d
}}

// decodeZstd returns how many bytes of into it has filled. It needs no memory beside that.
func decodeZstd(into, frame []byte) (int, error) {
	d := spareDecoders.Get().(*zstdDecoder)
	defer spareDecoders.Put(d)
	if d.context == nil {
		return 0, errors.New("libzstd has no memory")
	}
	// The library also has decoders for its obsolete formats, which no peer is to reach.
	if len(frame) < 4 || binary.LittleEndian.Uint32(frame) != C.ZSTD_MAGICNUMBER ||
		C.ZSTD_findFrameCompressedSize(address(frame), C.size_t(len(frame))) != C.size_t(len(frame)) {
		return 0, errors.New("it is not one frame of zstd")
	}
	size := C.ZSTD_decompressDCtx(d.context, address(into), C.size_t(len(into)), address(frame), C.size_t(len(frame)))
	if C.ZSTD_isError(size) != 0 {
		return 0, errors.New(C.GoString(C.ZSTD_getErrorName(size)))
	}
	return int(size), nil
}

func address(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }
