package qemusim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
)

func (l *Loader) ram() {
	for {
		start, word := len(l.in.kept), l.in.u64()
		flags := word & (l.Config.pageSize() - 1)
		switch flags {
		case flagBlockList:
			l.blockList(word - flags)
		case flagFlush:
			l.syncChannels()
		case flagEOS:
			if !l.Config.syncsByFlush() {
				l.syncChannels()
			}
			return
		default:
			l.record(flags, word-flags)
			if l.in.kept = l.in.kept[:start]; l.Loaded != nil {
				l.Loaded()
			}
		}
	}
}

func (l *Loader) blockList(total int) {
	for total > 0 {
		block, size := l.block(l.in.name()), l.in.u64()
		if total -= size; size != l.Config.Size(block) {
			refuse("block %d is listed with %d bytes", block, size)
		}
		if l.ignoreShared {
			l.in.u64()
		}
	}
}

func (l *Loader) block(name string) int {
	block := slices.IndexFunc(l.Config.Blocks, func(b Block) bool { return b.Name == name })
	if block < 0 {
		refuse("unknown block %q", name)
	}
	return block
}

// page returns a page, and whether it has been loaded before.
func (l *Loader) page(block, offset int) (page []byte, before bool) {
	size := l.Config.pageSize()
	if block < 0 || offset < 0 || offset%size != 0 || offset >= l.Config.Size(block) {
		refuse("block %d has no page at %#x", block, offset)
	}
	return l.Memory[block][offset : offset+size], l.received[block][offset/size].Swap(true)
}

func (l *Loader) record(flags, offset int) {
	if flags&flagContinue == 0 {
		l.lastBlock = l.block(l.in.name())
	}
	page, _ := l.page(l.lastBlock, offset)
	switch flags &^ flagContinue {
	case flagZero:
		l.in.expect("\x00")
		clear(page)
	case flagPage:
		l.in.fill(page)
	case flagCompressed:
		copy(page, l.in.blob())
	case flagDelta:
		l.in.expect("\x01")
		if err := DecodeDelta(page, l.in.bytes(l.in.u16())); err != nil {
			refuse("%w", err)
		}
	default:
		refuse("a RAM record has flags %#x", flags)
	}
}

// DecodeDelta applies an XBZRLE delta to a page.
func DecodeDelta(page, delta []byte) error {
	in := bytes.NewReader(delta)
	count := func() int {
		before := in.Len()
		if n, err := binary.ReadUvarint(in); err == nil && before-in.Len() <= 2 {
			return int(n)
		}
		return -1
	}
	for first := true; in.Len() > 0; first = false {
		skip, replace := count(), count()
		if skip < 0 || skip == 0 && !first || replace <= 0 || skip+replace > len(page) || replace > in.Len() {
			return errors.New("malformed delta")
		}
		_, _ = in.Read(page[skip : skip+replace])
		page = page[skip+replace:]
	}
	return nil
}

// syncChannels waits for a SYNC on each multifd channel, and lets them all go on.
func (l *Loader) syncChannels() {
	for _, c := range l.channels {
		l.await(c.arrived)
	}
	for _, c := range l.channels {
		l.signal(c.released)
	}
}

func (l *Loader) await(event chan struct{}) {
	select {
	case _, open := <-event:
		if !open {
			refuse("a multifd channel has ended early")
		}
	case <-l.ended:
		refuse("the migration has ended")
	}
}

func (l *Loader) signal(event chan struct{}) {
	select {
	case event <- struct{}{}:
	case <-l.ended:
		refuse("the migration has ended")
	}
}

// channel is a multifd channel of a Loader.
type channel struct {
	*Loader
	id                int
	in                *reader
	compressed        int // packets so far
	arrived, released chan struct{}
}

// load returns at the end of the channel. The main channel finds out if that is early.
func (c *channel) load() {
	defer close(c.arrived)
	for c.in.next(packetMagic[0]) || c.in.Buffered() > 0 {
		c.in.kept = c.in.kept[:0]
		c.in.expect(packetMagic)
		flags := c.in.u32()
		if flags == packetDevice {
			c.in.bytes(nameField + 4)
			c.Devices[c.id] = bytes.Clone(c.in.blob())
			c.signal(c.arrived)
			continue
		}
		if c.pages(flags); flags&packetSync != 0 {
			c.signal(c.arrived)
			c.await(c.released)
		}
	}
}

func (c *channel) pages(flags int) {
	_, normal, size, _, zero := c.in.u32(), c.in.u32(), c.in.u32(), c.in.u64(), c.in.u32()
	c.in.bytes(28)
	name, offsets := c.in.padded(nameField), c.in.bytes(8*c.Config.packetSlots())
	if normal+zero > c.Config.packetSlots() || zero > 0 && c.Config.Style == QEMU72 {
		refuse("a packet has %d normal and %d zero pages", normal, zero)
	}
	if normal > 0 {
		if compressed := flags&packetZlib != 0; compressed != (c.Config.Obstacle == CompressedPackets) {
			refuse("a packet has flags %#x, which is not this channel's compression", flags)
		} else if compressed {
			c.compressed++
			c.in.expect(string(buffer{}.u32(c.compressed)))
			size -= 4
		}
		if size != normal*c.Config.pageSize() {
			refuse("a packet of %d pages has %d bytes", normal, size)
		}
	}
	for i := range normal + zero {
		page, before := c.page(c.block(name), int(binary.BigEndian.Uint64(offsets[8*i:])))
		if i < normal {
			c.in.fill(page)
		} else if before {
			clear(page)
		}
	}
}
