package stream_test

import (
	"io"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

var pieceSizes = []int{1, 3, 100, 255, 256, 257, 1000, 1 << 20}

func writeInPieces(w io.Writer, data []byte, size int) {
	for piece := range slices.Chunk(data, size) {
		_, _ = w.Write(piece)
	}
}

func shut(status uint32) []byte { return cat(uint16(1), uint16(4), status) }

func TestTheReturnPathsLastWord(t *testing.T) {
	pong := cat(uint16(2), uint16(4), uint32(0))
	for name, c := range map[string]struct {
		data             []byte
		reported, loaded bool
	}{
		"success":                   {cat(pong, uint16(7), uint16(0), shut(0)), true, true},
		"the proxy's own":           {stream.AppendLoaded(nil), true, true},
		"failure":                   {cat(pong, shut(1)), true, false},
		"a cut one":                 {shut(0)[:7], false, false},
		"a look-alike in a message": {cat(uint16(99), uint16(8), shut(0)), false, false},
		"a look-alike in a bitmap":  {cat(uint16(5), uint16(4), str8("ram"), uint64(8), shut(0), shut(0)), false, false},
		"success after a bitmap":    {cat(uint16(5), uint16(4), str8("ram"), uint64(8), uint64(1), uint64(2), shut(0)), true, true},
	} {
		for _, size := range pieceSizes {
			var path stream.ReturnPath
			writeInPieces(&path, c.data, size)
			if reported, loaded := path.Result(); reported != c.reported || loaded != c.loaded {
				t.Errorf("%s, in pieces of %d: reported %v and loaded %v", name, size, reported, loaded)
			}
		}
	}
}

func devices(runState string) []byte {
	return cat(filled(1)[:700], named(full, 9, "globalstate", 1), uint32(len(runState)+1), runState, make([]byte, 100-len(runState)),
		footer(9), filled(1)[:700], footer(10))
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
			var tail stream.Tail
			if writeInPieces(&tail, c.data, size); tail.RunState() != c.runState || tail.Whole() != c.whole {
				t.Errorf("%s, in pieces of %d: the run state is %q, and whole is %v", name, size, tail.RunState(), tail.Whole())
			}
		}
	}
}

func TestAppendedRecords(t *testing.T) {
	wantBytes(t, stream.AppendPage([]byte("x"), "ram", 4096, filled(1)), cat("x", uint64(4096|page), str8("ram"), filled(1)))
	wantBytes(t, stream.AppendZero(nil, "ram", 4096), cat(uint64(4096|zero), str8("ram"), 0))
	wantBytes(t, stream.AppendDelta(nil, "ram", 4096, cat(0, 1, 2)), cat(uint64(4096|delta), str8("ram"), 1, uint16(3), 0, 1, 2))
	wantBytes(t, stream.AppendOpenReturnPath(nil), command(1))
}
