package shrink

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const pageSize = 4096

var codecs = []rdmaproto.Codec{rdmaproto.CodecMinLZ, rdmaproto.CodecZstd}

func noise(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func text(n int) (data []byte) {
	for len(data) < n {
		data = fmt.Appendf(data, "line %d of a log that says much the same\n", len(data))
	}
	return data[:n]
}

func TestWhatIsPackedComesBackOnlyAtItsOwnSize(t *testing.T) {
	for _, codec := range codecs {
		for _, data := range [][]byte{text(100), text(rdmaproto.MaxPacked), noise(1, 70000)} {
			packed := new(Worker).Pack(codec, data[:10], [][]byte{data[10:50], data[50:]})
			into := make([]byte, len(data))
			if err := Unpack(codec, into, packed); err != nil || !bytes.Equal(into, data) {
				t.Errorf("codec %d has not brought %d bytes back: %v", codec, len(data), err)
			}
			for _, size := range []int{0, len(data) - 1, len(data) + 1} {
				if Unpack(codec, make([]byte, size), packed) == nil {
					t.Errorf("codec %d takes %d bytes for %d", codec, len(data), size)
				}
			}
		}
	}
}

// One peer may be built with cgo, and the other without.
func TestLibzstdAndGosZstdReadEachOther(t *testing.T) {
	data, into := text(rdmaproto.MaxPacked), make([]byte, rdmaproto.MaxPacked)
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderCRC(false))
	if err := Unpack(rdmaproto.CodecZstd, into, encoder.EncodeAll(data, nil)); err != nil || !bytes.Equal(into, data) {
		t.Errorf("Go's frame has not come back: %v", err)
	}
	decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxWindow(rdmaproto.MaxPacked))
	if back, err := decoder.DecodeAll(new(Worker).Pack(rdmaproto.CodecZstd, data, nil), nil); err != nil || !bytes.Equal(back, data) {
		t.Errorf("Go has not read the frame: %v", err)
	}
}

func TestABombAllocatesNothingLikeItsSize(t *testing.T) {
	zeros := make([]byte, 64<<20)
	for _, codec := range codecs {
		bomb, into := new(Worker).Pack(codec, zeros, nil), make([]byte, pageSize)
		result := testing.Benchmark(func(b *testing.B) {
			for range min(b.N, 1) {
				if Unpack(codec, into, bomb) == nil {
					t.Errorf("codec %d has unpacked a bomb", codec)
				}
			}
		})
		if result.MemBytes > 4<<20 {
			t.Errorf("codec %d has allocated %d bytes", codec, result.MemBytes)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	for _, codec := range codecs {
		f.Add(uint16(codec), uint16(5000), new(Worker).Pack(codec, text(5000), nil))
	}
	f.Add(uint16(rdmaproto.CodecMinLZ), uint16(9), new(Worker).Pack(rdmaproto.CodecMinLZ, make([]byte, 1<<20), nil))
	f.Fuzz(func(t *testing.T, codec, size uint16, packed []byte) {
		const guard = 0xa5
		buffer := bytes.Repeat([]byte{guard}, int(size)+pageSize)
		_ = Unpack(rdmaproto.Codec(codec), buffer[:size:size], packed)
		if bytes.Count(buffer[size:], []byte{guard}) != pageSize {
			t.Error("the decoder has written past its buffer")
		}
	})
}

func TestASampleTellsWhatWouldCompress(t *testing.T) {
	for _, size := range []int{16 << 10, 32 << 10, 128 << 10, 1 << 20} {
		halfEmpty := noise(2, size)
		for at := 0; at < size; at += pageSize {
			clear(halfEmpty[at+pageSize/2 : at+pageSize])
		}
		for name, data := range map[string][]byte{"text": text(size), "zeros": make([]byte, size), "half-empty pages": halfEmpty} {
			if !Promising([][]byte{data}) {
				t.Errorf("%d bytes of %s do not look as if they would compress", size, name)
			}
		}
		for seed := range byte(50) {
			if data := noise(seed, size); Promising([][]byte{data[:pageSize], data[pageSize:]}) {
				t.Errorf("%d bytes of noise look as if they would compress", size)
			}
		}
	}
}
