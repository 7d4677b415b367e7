package stream

import "cmp"

// blockList is the stream's blocks, with an index by name.
type blockList struct {
	entries []Block
	byName  map[string]int
}

// holds says whether a whole, aligned page at offset lies in the block.
func (l *blockList) holds(block int, offset uint64, pageSize int) bool {
	size := l.entries[block].Size
	return offset%uint64(pageSize) == 0 && offset < size && size-offset >= uint64(pageSize)
}

func (p *Parser) ramRecord(c *cursor) Record {
	word := c.u64()
	if c.short {
		return Record{}
	}
	// The page size can be unknown only up to the block list, whose flag lies below any.
	flags := word & uint64(cmp.Or(p.facts.PageSize, 1<<minPageBits)-1)
	offset := word - flags
	listed := p.blocks.entries != nil

	switch kind := flags &^ ramContinue; {
	case flags == ramBlockList && !listed && p.sectionType == sectionStart:
		return p.blockList(c, offset)
	case !listed:
		return p.giveUp("the RAM section does not open with the block list")
	case kind == ramPage || kind == ramZero || kind == ramXBZRLE:
		return p.pageRecord(c, flags, offset)
	case flags == ramMultifdFlush:
		p.syncByFlush = p.syncByFlush || p.sectionType == sectionStart
		return Record{Kind: Flush, Sync: true}
	case flags == ramEOS:
		p.state = atFooter
		if p.sectionType == sectionEnd {
			p.ramEnded = true
			return Record{Kind: End, Sync: !p.syncByFlush}
		}
		return Record{Kind: Pause, Sync: !p.syncByFlush}
	case kind == ramCompressed:
		return p.giveUp("pages are compressed")
	default:
		return p.giveUp("a RAM record has unknown flags %#x", flags)
	}
}

func (p *Parser) blockList(c *cursor, total uint64) Record {
	list := blockList{byName: map[string]int{}}
	for total > 0 {
		name, size := string(c.str8()), c.u64()
		if p.facts.IgnoreShared {
			c.u64() // the region's address
		}
		if p.facts.PostcopyRAM {
			c.skipPageSize()
		}
		if c.short {
			return Record{}
		}
		if _, twice := list.byName[name]; twice || size > total {
			return p.giveUp("the block list is malformed at %q", name)
		}
		if len(list.entries) == MaxBlocks {
			return p.giveUp("the guest has more than %d RAM blocks", MaxBlocks)
		}
		list.byName[name] = len(list.entries)
		list.entries = append(list.entries, Block{name, size})
		total -= size
	}
	if list.entries == nil {
		return p.giveUp("the guest has no RAM")
	}
	if _, isRISCV := list.byName[riscvROM]; p.facts.PageSize == 0 && !isRISCV {
		return p.lacksPageSize()
	}
	p.blocks, p.facts.PageSize = list, cmp.Or(p.facts.PageSize, 4096)
	return Record{Kind: BlockList}
}

// skipPageSize passes over the field that only a block of huge pages has. What may
// stand in its place is a name, which is not empty, or a record of flags alone.
func (c *cursor) skipPageSize() {
	const smallest, lengthOfName = 4096, 56
	ahead := *c
	if word := ahead.u64(); ahead.short || word >= smallest && word>>lengthOfName == 0 {
		*c = ahead
	}
}

func (p *Parser) pageRecord(c *cursor, flags, offset uint64) Record {
	r := Record{Block: p.lastBlock - 1, Offset: offset}
	known := p.lastBlock != 0
	if flags&ramContinue == 0 {
		r.Block, known = p.blocks.byName[string(c.str8())]
	}
	wellFormed := true
	switch flags &^ ramContinue {
	case ramPage:
		r.Kind, r.Data = Page, c.take(p.facts.PageSize)
	case ramZero:
		r.Kind, r.Data = Zero, c.take(1)
		wellFormed = c.short || r.Data[0] == 0
	case ramXBZRLE:
		encoding := c.u8()
		r.Kind, r.Data = Delta, c.take(int(c.u16()))
		wellFormed = encoding == xbzrleEncoding && len(r.Data) <= p.facts.PageSize
	}
	switch {
	case c.short:
		return Record{}
	case !known || !p.blocks.holds(r.Block, offset, p.facts.PageSize):
		return p.giveUp("a RAM record at %#x lies outside the listed blocks", offset)
	case !wellFormed:
		return p.giveUp("the RAM record at %#x is malformed", offset)
	}
	p.lastBlock = r.Block + 1
	return r
}
