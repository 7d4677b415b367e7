package stream

// A pseries guest's hashed page table lies outside its RAM, and has a section that goes on beside
// RAM's. That is parsed only to find where it ends.
const (
	hashTableName    = "spapr/htab"
	hashTableVersion = 1

	hashEntrySize = 16
)

// hashTableHeader reads the word that opens each part. Only 0 is followed by entries. Any other
// value gives the table's size, or says that there is none.
func (p *Parser) hashTableHeader(c *cursor) Record {
	word := c.u32()
	if c.short {
		return Record{}
	}
	p.state = atFooter
	if word == 0 {
		p.state = inHashEntries
	}
	return Record{Kind: Framing}
}

func (p *Parser) hashEntries(c *cursor) Record {
	index, valid, invalid := c.u32(), c.u16(), c.u16()
	switch {
	case c.short:
		return Record{}
	case index == 0 && valid == 0 && invalid == 0:
		p.state = atFooter
	default:
		p.passOver(uint64(valid)*hashEntrySize, inHashEntries)
	}
	return Record{Kind: Framing}
}
