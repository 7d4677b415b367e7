package stream

// From machine type 8.0 on, each virtio-mem device tells which of its ranges are
// plugged, before RAM's section starts or just after. That is parsed only to find where it ends.
var virtioMemEarly = []byte("virtio-mem-device-early")

const virtioMemVersion = 1

func (p *Parser) virtioMem(c *cursor, id uint32) Record {
	c.take(8) // the region's address
	regionSize, blockSize := c.u64(), c.u64()
	c.take(4 + 8) // the NUMA node, the plugged size
	if c.short {
		return Record{}
	}
	if blockSize == 0 || regionSize < blockSize {
		return p.giveUp("the state of a virtio-mem device is malformed")
	}
	words := (regionSize/blockSize-1)/64 + 1 // one bit for each block
	p.passOver(8*words, atFooter)
	p.sectionID, p.sectionType = id, sectionFull
	return Record{Kind: Framing}
}
