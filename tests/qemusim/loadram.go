package qemusim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
)

func (l *Loader) ram() {
	for {
		start, word := len(l.in.kept), l.in.u64()
		flags := word & (l.Config.pageSize() - 1)
		switch {
		case flags == flagEOS:
			if !l.Config.syncsByFlush() && !l.listening {
				l.syncChannels()
			}
			return
		case l.listening:
			l.postcopyRecord(l.in, &l.lastBlock, word)
			l.in.kept = l.in.kept[:start]
		case flags == flagBlockList:
			l.blockList(word - flags)
		case flags == flagFlush:
			l.syncChannels()
		default:
			l.record(word)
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
		if l.advised && l.Config.Blocks[block].Huge {
			l.in.expect(string(buffer{}.u64(HugePage)))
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

func (l *Loader) state(block, offset int) *pageState {
	return &l.pages[block][offset/l.Config.pageSize()]
}

// page marks a page as received. It returns the page, and whether it had that mark before.
func (l *Loader) page(block, offset int) (page []byte, before bool) {
	size := l.Config.pageSize()
	if block < 0 || offset < 0 || offset%size != 0 || offset >= l.Config.Size(block) {
		refuse("block %d has no page at %#x", block, offset)
	}
	return l.Memory[block][offset : offset+size], l.state(block, offset).received.Swap(true)
}

// stored notes that the loader has itself touched a page.
func (l *Loader) stored(block, offset int) {
	l.state(block, offset).filled.Store(true)
	l.Allocate(block, offset, 1)
}

// locate reads the name of a record's block, if it has one, into lastBlock.
func (l *Loader) locate(in *reader, lastBlock *int, word int) (flags, offset int) {
	flags = word & (l.Config.pageSize() - 1)
	if flags&flagContinue == 0 {
		*lastBlock = l.block(in.name())
	}
	return flags &^ flagContinue, word - flags
}

func (l *Loader) record(word int) {
	flags, offset := l.locate(l.in, &l.lastBlock, word)
	page, _ := l.page(l.lastBlock, offset)
	switch flags {
	case flagZero:
		l.in.expect("\x00")
		clear(page)
	case flagPage:
		l.in.fill(page)
	case flagCompressed, flagUnknown:
		copy(page, l.in.blob())
	case flagDelta:
		l.in.expect("\x01")
		delta := l.in.bytes(l.in.u16())
		if len(delta) == 0 { // it touches no memory
			return
		}
		if err := DecodeDelta(page, delta); err != nil {
			refuse("%w", err)
		}
	default:
		refuse("a RAM record has flags %#x", flags)
	}
	l.stored(l.lastBlock, offset)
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

func (l *Loader) awaitClosed(event chan struct{}) {
	select {
	case <-event:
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
	hasDevice         chan struct{} // closed at its device state, or at its end
}

func (c *channel) awaitDevice() {
	c.awaitClosed(c.hasDevice)
	if c.Devices[c.id] == nil {
		refuse("a multifd channel has ended early")
	}
}

// load returns at the end of the channel. The main channel finds out if that is early.
func (c *channel) load() {
	defer close(c.arrived)
	noMoreDevices := sync.OnceFunc(func() { close(c.hasDevice) })
	defer noMoreDevices()
	for c.in.next(packetMagic[0]) || c.in.Buffered() > 0 {
		c.in.kept = c.in.kept[:0]
		c.in.expect(packetMagic)
		flags := c.in.u32()
		if flags == packetDevice {
			c.in.bytes(nameField + 4)
			c.Devices[c.id] = bytes.Clone(c.in.blob())
			noMoreDevices()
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
		block, offset := c.block(name), int(binary.BigEndian.Uint64(offsets[8*i:]))
		switch page, before := c.page(block, offset); {
		case i < normal:
			c.in.fill(page)
		case before || c.Config.Postcopy:
			clear(page)
		default:
			continue
		}
		c.stored(block, offset)
	}
}
