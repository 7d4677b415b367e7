package watch_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"strings"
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

func runState(name string) []byte {
	return cat(4, uint32(9), "\x0bglobalstate", uint32(0), uint32(1), uint32(len(name)+1), name, make([]byte, 100-len(name)), footer(9))
}

// devices ends in the run state. The guest has written a look-alike into what comes before.
func devices(state string) []byte {
	return cat(bytes.Repeat([]byte{1}, 700), runState("forged"), footer(8), runState(state))
}

// hotPlugged is a device behind the run state, all of whose state the guest can write.
var hotPlugged = cat(4, uint32(10), "\x03nic", uint32(0), uint32(1), uint32(0), uint32(0), 5, "\x07nic/sub", uint32(1), runState("forged")[:130], footer(10))

const (
	runStateEntry   = `{"name": "globalstate", "fields": [{"size": 4}, {"size": 100}]}`
	hotPluggedEntry = `{"name": "nic", "fields": [{"size": 4, "array_len": 2}], "subsections": [{"vmsd_name": "nic/sub", "fields": [{"size": 130}]}]}`
)

func described(entries ...string) []byte {
	text := `{"page_size": 4096, "devices": [` + strings.Join(entries, ", ") + `]}`
	return cat(0, 6, uint32(len(text)), text)
}

func ping(value uint32) []byte { return cat(8, uint16(2), uint16(4), value) }

func TestTheTailIsReadFromItsEnd(t *testing.T) {
	run, plugged := cat(8, uint16(5), uint16(0)), described(`{"name": "timer"}`, runStateEntry, hotPluggedEntry)
	endOfRAM := cat(runState("forged")[:122], uint64(0x10), footer(2))
	for name, c := range map[string]struct {
		data     []byte
		runState string
		whole    bool
		ping     uint32
	}{
		"with a description":        {cat(devices("running"), described(runStateEntry)), "running", true, 0},
		"without one":               {cat(devices("paused"), 0), "paused", true, 0},
		"with a hot-plugged device": {cat(devices("paused"), hotPlugged, plugged), "paused", true, 0},
		"behind much guest memory":  {cat(bytes.Repeat(runState("forged"), 25_000), devices("paused"), hotPlugged, plugged), "paused", true, 0},
		"with no run state stored":  {cat(runState("forged"), described(`{"name": "timer"}`)), "running", true, 0},
		"a postcopy package":        {cat(devices("paused"), ping(3), run), "paused", false, 3},
		"one that awaits an answer": {cat(devices("running"), ping(3), ping(0x42), run), "running", false, 0x42},
		"the end of postcopy":       {cat(endOfRAM, 0), "", true, 0},
		"cut in the description":    {cat(devices("running"), plugged[:20]), "", false, 0},
		"cut where an entry ends":   {cat(devices("running"), plugged[:len(plugged)-2]), "", false, 0},
		"cut before the end mark":   {devices("running"), "", false, 0},
		"cut inside the run state":  {devices("running")[:900], "", false, 0},
	} {
		for _, size := range pieceSizes {
			if len(c.data)/size > 10_000 {
				continue
			}
			var tail watch.Tail
			if writeInPieces(&tail, c.data, size); tail.RunState() != c.runState || tail.Whole() != c.whole || tail.LastPing() != c.ping {
				t.Errorf("%s, in pieces of %d: the run state is %q, whole is %v, and the ping %d", name, size, tail.RunState(), tail.Whole(), tail.LastPing())
			}
		}
	}
}

func FuzzWatchers(f *testing.F) {
	f.Add(cat(uint16(5), uint16(4), "\x03ram", uint64(1<<64-1), shut(0)), uint8(1))
	f.Add(cat(runState("running"), hotPlugged, described(runStateEntry, hotPluggedEntry)), uint8(7))

	f.Fuzz(func(t *testing.T, data []byte, step uint8) {
		var paths [2]watch.ReturnPath
		var tails [2]watch.Tail
		allocs.Bound(t, len(data), func() {
			paths, tails = [2]watch.ReturnPath{}, [2]watch.Tail{}
			for i, size := range []int{1 + int(step), 1 + len(data)} {
				writeInPieces(&paths[i], data, size)
				writeInPieces(&tails[i], data, size)
			}
		})
		reported, loaded := paths[0].Result()
		if r, l := paths[1].Result(); r != reported || l != loaded || tails[0].Whole() != tails[1].Whole() || tails[0].RunState() != tails[1].RunState() {
			t.Fatalf("reads of %d bytes give another result", 1+int(step))
		}
	})
}
