package watch

import "bytes"

// The header of the section that holds the run state, from its name on. A
// length and the state's name follow.
var runStateMark = []byte("\x0bglobalstate\x00\x00\x00\x00\x00\x00\x00\x01")

const (
	runStateField = 4 + 100
	tailWindow    = 256

	sectionFooter, sectionEOF = 0x7e, 0x00
)

// Tail watches the device state that follows the RAM section. That cannot be
// parsed, so Tail only recognises landmarks in it. The zero value is ready.
type Tail struct {
	window   []byte
	runState string
}

// Write takes the next bytes of the stream. It never fails.
func (t *Tail) Write(p []byte) (int, error) {
	t.window = append(t.window, p[:min(len(p), tailWindow)]...)
	t.findRunState(t.window)
	if len(p) > tailWindow {
		t.findRunState(p)
		t.window = append(t.window[:0], p[len(p)-tailWindow:]...)
	}
	t.window = t.window[:copy(t.window, t.window[max(0, len(t.window)-tailWindow):])]
	return len(p), nil
}

func (t *Tail) findRunState(b []byte) {
	if _, field, ok := bytes.Cut(b, runStateMark); ok && len(field) >= runStateField {
		name, _, _ := bytes.Cut(field[4:runStateField], []byte{0})
		t.runState = string(name)
	}
}

// RunState returns the guest's state before switchover, such as "running" or
// "paused", or "" if it has not been seen.
func (t *Tail) RunState() string { return t.runState }

// Whole says whether the bytes so far end as a complete stream does: with the
// JSON that describes the devices, or with a footer and the end mark.
func (t *Tail) Whole() bool {
	w := t.window
	return bytes.HasSuffix(w, []byte("]}")) ||
		len(w) >= 6 && w[len(w)-6] == sectionFooter && w[len(w)-1] == sectionEOF
}
