package stream

// An s390x guest has a byte of attributes for each page, in a section that goes on beside RAM's.
// That is parsed only to find where it ends.
const (
	attributesName    = "s390-storage_attributes"
	attributesVersion = 0

	attributesEOS  = 0x01
	attributesMore = 0x02
	attributesDone = 0x08
)

func (p *Parser) attributesRecord(c *cursor) Record {
	flags := c.u64() & uint64(p.facts.PageSize-1) // the rest is the first page's address
	var count uint64
	if flags == attributesMore {
		count = c.u64()
	}
	switch {
	case c.short:
		return Record{}
	case flags == attributesEOS:
		p.state = atFooter
	case flags == attributesMore || flags == attributesDone:
		p.passOver(count, inAttributes)
	default:
		return p.giveUp("the storage attributes have unknown flags %#x", flags)
	}
	return Record{Kind: Framing}
}
