package watch

import (
	"bytes"
	"encoding/binary"
)

// A stream ends with the last device's footer, the byte that ends the sections, and QEMU's description
// of the devices: a type, a length and JSON. The marker reaches from that footer to the opening brace.
const (
	typesAt    = footerSize
	lengthAt   = typesAt + 2
	textAt     = lengthAt + 4
	markerSize = textAt + 1
)

// Ending finds where the devices' state seems to end. A guest can write such a marker into a device,
// so Ending only delays bytes, and each comes out once and in order. The zero value is ready.
type Ending struct {
	// Withhold keeps back the byte that ends the sections, without which no QEMU runs the guest.
	Withhold bool
	// Description is the length of the one behind the last marker, or 0.
	Description int

	window []byte // the last bytes, in which a marker may have begun
	kept   []byte // those that have not come out
	// suspect is how long kept would be at the end of the description that is being withheld.
	suspect int
}

// Next takes the stream's next bytes, and returns those to pass on. If they have had a marker, last
// follows pass, and a QEMU that reads its final byte has loaded every device.
func (e *Ending) Next(data []byte) (pass, last []byte) {
	e.window = append(e.window[max(0, len(e.window)-markerSize+1):], data...)
	e.kept = append(e.kept, data...)
	found := lastMarker(e.window)
	switch {
	case found >= 0:
	case !e.Withhold:
		return e.Rest(), nil
	case len(e.kept) <= e.suspect:
		return nil, nil
	default:
		e.suspect = 0
		return e.take(len(e.kept) - markerSize + 1), nil
	}
	e.Description = int(binary.BigEndian.Uint32(e.window[found+lengthAt:]))
	marker, size := len(e.kept)-len(e.window)+found, markerSize
	if e.Withhold {
		size, e.suspect = footerSize, textAt-footerSize+e.Description
	}
	pass = e.take(marker)
	return pass, e.take(marker + size - len(pass))
}

// Rest returns what is left once the stream has ended.
func (e *Ending) Rest() []byte { return e.take(len(e.kept)) }

func (e *Ending) take(n int) (taken []byte) {
	n = max(n, 0)
	taken, e.kept = e.kept[:n:n], e.kept[n:]
	return taken
}

// lastMarker returns where the last whole marker begins, or -1. The length's first byte is zero, which bounds what is withheld.
func lastMarker(b []byte) int {
	for end := len(b); ; {
		at := bytes.LastIndex(b[:end], []byte{sectionEOF, sectionDescription, 0}) - typesAt
		if at < 0 {
			return -1
		}
		if at+markerSize <= len(b) && b[at] == sectionFooter && b[at+textAt] == '{' {
			return at
		}
		end = at + typesAt + 1
	}
}
