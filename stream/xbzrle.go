package stream

import "errors"

var errBadDelta = errors.New("stream: malformed XBZRLE delta")

// ApplyDelta changes page by an XBZRLE delta. It never writes outside page, and
// applying a delta twice gives what applying it once does. After an error the
// page may be partly changed.
func ApplyDelta(page, delta []byte) error {
	c := cursor{buf: delta}
	for at := 0; c.pos < len(delta); {
		skip, count := c.runLength(), c.runLength()
		replacement := c.take(count)
		if c.short || count == 0 || (skip == 0 && at > 0) || at+skip+count > len(page) {
			return errBadDelta
		}
		at += skip + copy(page[at+skip:], replacement)
	}
	return nil
}

// runLength reads a ULEB128 number of one or two bytes.
func (c *cursor) runLength() int {
	const more = 0x80
	low := int(c.u8())
	if low&more == 0 {
		return low
	}
	high := int(c.u8())
	c.short = c.short || high&more != 0
	return low&^more | high<<7
}
