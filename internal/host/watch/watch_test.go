package watch_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/tests/allocs"
)

var pieceSizes = []int{1, 3, 100, 255, 256, 257, 1000, 1 << 20}

func writeInPieces(w io.Writer, data []byte, size int) {
	for piece := range slices.Chunk(data, size) {
		_, _ = w.Write(piece)
	}
}

// cat joins big-endian fields. An int is one byte.
func cat(fields ...any) (b []byte) {
	for _, field := range fields {
		switch field := field.(type) {
		case int:
			b = append(b, byte(field))
		case string:
			b = append(b, field...)
		default:
			b, _ = binary.Append(b, binary.BigEndian, field)
		}
	}
	return b
}

func shut(status uint32) []byte { return cat(uint16(1), uint16(4), status) }

func TestTheReturnPathsLastWord(t *testing.T) {
	pong := cat(uint16(2), uint16(4), uint32(0))
	for name, c := range map[string]struct {
		data             []byte
		reported, loaded bool
	}{
		"success":                   {cat(pong, uint16(7), uint16(0), shut(0)), true, true},
		"the proxy's own":           {watch.AppendLoaded(nil), true, true},
		"failure":                   {cat(pong, shut(1)), true, false},
		"a cut one":                 {shut(0)[:7], false, false},
		"a look-alike in a message": {cat(uint16(99), uint16(8), shut(0)), false, false},
		"a look-alike in a bitmap":  {cat(uint16(5), uint16(4), "\x03ram", uint64(8), shut(0), shut(0)), false, false},
		"success after a bitmap":    {cat(uint16(5), uint16(4), "\x03ram", uint64(8), uint64(1), uint64(2), shut(0)), true, true},
	} {
		for _, size := range pieceSizes {
			var path watch.ReturnPath
			writeInPieces(&path, c.data, size)
			if reported, loaded := path.Result(); reported != c.reported || loaded != c.loaded {
				t.Errorf("%s, in pieces of %d: reported %v and loaded %v", name, size, reported, loaded)
			}
		}
	}
}

func footer(id uint32) []byte { return cat(0x7e, id) }

func devices(runState string) []byte {
	state := bytes.Repeat([]byte{1}, 700)
	return cat(state, 4, uint32(9), "\x0bglobalstate", uint32(0), uint32(1), uint32(len(runState)+1), runState, make([]byte, 100-len(runState)),
		footer(9), state, footer(10))
}

func TestTheTailsLandmarks(t *testing.T) {
	const description = `{"page_size": 4096, "devices": [{"name": "timer"}]}`
	for name, c := range map[string]struct {
		data     []byte
		runState string
		whole    bool
	}{
		"with a description":       {cat(devices("running"), 0, 6, uint32(len(description)), description), "running", true},
		"without one":              {cat(devices("paused"), 0), "paused", true},
		"cut in the description":   {cat(devices("running"), 0, 6, uint32(len(description)), description[:20]), "running", false},
		"cut before the end mark":  {devices("running"), "running", false},
		"cut inside the run state": {devices("running")[:740], "", false},
	} {
		for _, size := range pieceSizes {
			var tail watch.Tail
			if writeInPieces(&tail, c.data, size); tail.RunState() != c.runState || tail.Whole() != c.whole {
				t.Errorf("%s, in pieces of %d: the run state is %q, and whole is %v", name, size, tail.RunState(), tail.Whole())
			}
		}
	}
}

func FuzzWatchers(f *testing.F) {
	f.Add(cat(uint16(5), uint16(4), "\x03ram", uint64(1<<64-1), shut(0)), uint8(1))
	f.Add(cat(devices("running")[680:900], footer(1), 0), uint8(7))

	f.Fuzz(func(t *testing.T, data []byte, step uint8) {
		var paths [2]watch.ReturnPath
		var tails [2]watch.Tail
		allocs.Bound(t, 0, func() {
			paths, tails = [2]watch.ReturnPath{}, [2]watch.Tail{}
			for i, size := range []int{1 + int(step), 1 + len(data)} {
				writeInPieces(&paths[i], data, size)
				writeInPieces(&tails[i], data, size)
			}
		})
		reported, loaded := paths[0].Result()
		if r, l := paths[1].Result(); r != reported || l != loaded || tails[0].Whole() != tails[1].Whole() {
			t.Fatalf("reads of %d bytes give another result", 1+int(step))
		}
	})
}
