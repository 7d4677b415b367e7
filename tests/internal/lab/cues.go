package lab

import (
	"bytes"
	"encoding/binary"
	"regexp"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Phases are the moments of a migration that faults are aimed at, in order.
var Phases = []struct {
	Name string
	Cue  Cue
}{
	{"set-up", Message("blocks")},
	{"the first pass", AfterBytes(4 * MiB)},
	{"a later pass", LaterPass},
	{"switchover", Seal},
	{"the final acknowledgement", Message("finish")},
}

// Message is the cue of a control message.
func Message(name string) Cue {
	return func(next []byte, _ Place) bool { return bytes.Contains(next, []byte(`{"type":"`+name+`"`)) }
}

// AfterBytes is the cue of an amount of traffic.
func AfterBytes(n int) Cue { return func(_ []byte, at Place) bool { return at.carried > n } }

var laterPass = regexp.MustCompile(`^[^{]*\{"type":"progress","body":\{"pass":([3-9]|\d\d)`)

// LaterPass is the cue of the third pass.
func LaterPass(next []byte, _ Place) bool { return laterPass.Match(next) }

// DeviceState is the cue of what follows the commit point.
func DeviceState(next []byte, at Place) bool {
	const heartbeat = 8 + rdmaproto.FrameHeaderSize
	if at.committed && len(next) > 4*heartbeat {
		return true
	}
	return bytes.Contains(next, []byte("cpu_common")) || bytes.Contains(unpacked(next), []byte("cpu_common"))
}

// Seal is the cue of the source's request to seal, as a message or in the main channel's stream.
// A hold keeps back only the one that comes first, and the message alone makes the destination seal.
func Seal(next []byte, at Place) bool {
	return commitEnd(next) > 0 || Message("seal")(next, at)
}

// loaded is the cue of a frame that ends with the destination QEMU's word that it has loaded the guest.
// More frames can follow it in the same read.
func loaded(next []byte, _ Place) bool {
	const lengthSize = 4
	word := watch.AppendLoaded(nil)
	for start := lengthSize; start < len(next); start++ {
		var frame rdmaproto.Frame
		end := start + int(binary.BigEndian.Uint32(next[start-lengthSize:]))
		if end <= len(next) && bytes.HasSuffix(next[start:end], word) && frame.Decode(next[start:end]) == nil {
			return true
		}
	}
	return false
}

// commitEnd returns where in data a frame ends whose last operation is the commit, or 0.
func commitEnd(data []byte) int {
	const maxOps, lengthSize = 300, 4
	commit := append([]byte{byte(rdmaproto.OpCommit)}, make([]byte, 10)...)
	for at := 0; ; at++ {
		found := bytes.Index(data[at:], commit)
		if found < 0 {
			return 0
		}
		at += found
		for ahead := range maxOps {
			start := at - ahead*rdmaproto.OpSize - rdmaproto.FrameHeaderSize
			if start < lengthSize {
				break
			}
			var frame rdmaproto.Frame
			end := start + int(binary.BigEndian.Uint32(data[start-lengthSize:]))
			if end <= len(data) && frame.Decode(data[start:end]) == nil && len(frame.Ops) == ahead+1 {
				return end
			}
		}
	}
}

// unpacked returns the packed frames that lie whole in data, unpacked and joined.
func unpacked(data []byte) (frames []byte) {
	for _, codec := range []rdmaproto.Codec{rdmaproto.CodecMinLZ, rdmaproto.CodecZstd} {
		for rest := data; ; {
			var found bool
			if _, rest, found = bytes.Cut(rest, []byte{byte(rdmaproto.OpPacked), 0, 0, byte(codec)}); !found || len(rest) < 12 {
				break
			}
			length, size, packed := binary.BigEndian.Uint32(rest), binary.BigEndian.Uint64(rest[4:]), rest[12:]
			if uint64(length) > uint64(len(packed)) || size > rdmaproto.MaxPacked {
				continue
			}
			if frame := make([]byte, size); shrink.Unpack(codec, frame, packed[:length]) == nil {
				frames = append(frames, frame...)
			}
		}
	}
	return frames
}
