package watch

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
)

const (
	sectionFooter, sectionEOF, sectionDescription = 0x7e, 0x00, 0x06

	footerSize = 1 + 4
	// reach is how much state the devices behind the run state may have. Only those
	// that were hot-plugged come there.
	reach          = 1 << 20
	maxDescription = 16 << 20
)

// Tail keeps the end of a stream. Device state has no lengths, and the guest can write
// much of it, so Tail never searches it. It counts back from the end, by what QEMU
// alone has written there. The zero value is ready.
type Tail struct{ kept []byte }

// Write takes the next bytes of the stream. It never fails.
func (t *Tail) Write(p []byte) (int, error) {
	t.kept = append(t.kept, p...)
	if len(t.kept) > 2*reach {
		// The description is text, so it begins after the last zero byte.
		text := max(bytes.LastIndexByte(t.kept, 0), len(t.kept)-maxDescription)
		if text > 2*reach {
			t.kept = t.kept[:copy(t.kept, t.kept[text-reach:])]
		}
	}
	return len(p), nil
}

// split returns the device sections of a stream that has ended, and QEMU's description
// of them if there is one. sections is nil if the stream is cut.
func (t *Tail) split() (sections, description []byte) {
	b, zero := t.kept, bytes.LastIndexByte(t.kept, 0)
	for at := max(zero-3, 2); at <= zero && at+4 < len(b); at++ {
		if b[at-2] == sectionEOF && b[at-1] == sectionDescription && int(binary.BigEndian.Uint32(b[at:])) == len(b)-at-4 {
			return b[:at-2], b[at+4:]
		}
	}
	if zero == len(b)-1 && zero >= footerSize && b[zero-footerSize] == sectionFooter {
		return b[:zero], nil
	}
	return nil, nil
}

// Whole says whether the bytes so far end as a complete stream does.
func (t *Tail) Whole() bool {
	sections, _ := t.split()
	return sections != nil
}

// LastPing returns the last PING of a postcopy package that has just ended, or 0.
func (t *Tail) LastPing() uint32 {
	_, ping := cutPing(bytes.TrimSuffix(t.kept, []byte(runCommand)))
	return ping
}

func cutPing(b []byte) (before []byte, ping uint32) {
	at := len(b) - len(pingCommand) - 4
	if at < 0 || !bytes.HasPrefix(b[at:], []byte(pingCommand)) {
		return b, 0
	}
	return b[:at], binary.BigEndian.Uint32(b[len(b)-4:])
}

// RunState returns the guest's state before switchover, such as "running" or "paused",
// once a stream or a postcopy package has ended. It returns "" if that cannot be told.
func (t *Tail) RunState() string {
	const name, size = "\x0bglobalstate\x00\x00\x00\x00\x00\x00\x00\x01", 4 + 100
	sections, description := t.split()
	if devices, isPackage := bytes.CutSuffix(t.kept, []byte(runCommand)); isPackage {
		devices, _ = cutPing(devices)
		sections, _ = cutPing(devices)
	}
	// The guest is stopped, so only the end of the description is decoded.
	entry := bytes.LastIndex(description, []byte(`{"name": "globalstate"`))
	if description != nil && entry < 0 {
		return "running" // as QEMU takes a stream that has no run state
	}
	behind := bytesBehind(description[max(entry, 0):])
	at := len(sections) - behind - footerSize - size - len(name)
	if behind < 0 || at < 0 || !bytes.HasPrefix(sections[at:], []byte(name)) {
		return ""
	}
	field := sections[at+len(name):][4:size]
	if field[len(field)-1] != 0 { // postcopy's last section ends in flags, behind guest memory
		return ""
	}
	state, _, _ := bytes.Cut(field, []byte{0})
	return string(state)
}

// layout describes a device's section, or a subsection of it.
type layout struct {
	Name   string
	Format string `json:"vmsd_name"`
	Fields []struct {
		Size   int
		Length int `json:"array_len"`
	}
	Subsections []layout
}

func (l layout) size() (n int) {
	for _, field := range l.Fields {
		n += field.Size * max(field.Length, 1)
	}
	for _, sub := range l.Subsections {
		n += 1 + 1 + len(sub.Format) + 4 + sub.size() // type, name, version, body
	}
	return n
}

// bytesBehind adds up the sections that follow the first in the end of a description,
// or returns -1. Without a description, the run state is found only where it is the last.
func bytesBehind(entries []byte) (n int) {
	if len(entries) == 0 {
		return 0
	}
	var devices []layout
	if json.Unmarshal(append([]byte("["), entries[:len(entries)-1]...), &devices) != nil {
		return -1
	}
	for _, d := range devices[1:] {
		n += 1 + 4 + 1 + len(d.Name) + 4 + 4 + d.size() + footerSize // type, id, name, instance, version, body, footer
	}
	return n
}
