package stream

// The dirty-bitmap section is parsed only to find where it ends, so that it does
// not hide the RAM sections behind it.
const (
	bitmapVersion = 1

	bitmapEOS        = 0x01
	bitmapZeroes     = 0x02
	bitmapName       = 0x04
	bitmapDeviceName = 0x08
	bitmapStart      = 0x10
	bitmapBits       = 0x40
	bitmapMoreFlags  = 0x80
)

func (p *Parser) bitmapRecord(c *cursor) Record {
	flags := c.u8()
	if flags&bitmapMoreFlags != 0 {
		return p.giveUp("a dirty bitmap has unknown flags")
	}
	if flags&bitmapDeviceName != 0 {
		c.str8()
	}
	if flags&bitmapName != 0 {
		c.str8()
	}
	var data uint64
	switch {
	case flags&bitmapStart != 0:
		c.take(4 + 1) // granularity, flags
	case flags&bitmapBits != 0:
		c.take(8 + 4) // first sector, sectors
		if flags&bitmapZeroes == 0 {
			data = c.u64()
		}
	}
	switch {
	case c.short:
		return Record{}
	case flags&bitmapEOS != 0 && flags != bitmapEOS:
		return p.giveUp("a dirty bitmap has unknown flags")
	case flags == bitmapEOS:
		p.state = atFooter
	default:
		p.passOver(data, inBitmaps)
	}
	return Record{Kind: Framing}
}
