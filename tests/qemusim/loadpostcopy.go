package qemusim

import (
	"bytes"
	"sync"
	"sync/atomic"
)

// pageState is what a destination QEMU and its kernel know of a page, beside its content.
type pageState struct {
	// received is QEMU's bit. It asks for no page that has it, and reports it in a recovery.
	received atomic.Bool
	// exists is false for a hole, at which the guest faults in postcopy. It is kept in the
	// first page of each host page.
	exists atomic.Bool
	// filled means that the loader has itself stored to the page before postcopy.
	filled    atomic.Bool
	discarded bool
}

// switchover is a Loader's way into postcopy.
type switchover struct {
	advised   bool
	switching sync.Once
	listening bool

	// preempt returns the preempt channel, and waits for it if it has not connected yet.
	preempt func() (Conn, error)
	// urgentPage is closed at that channel's first host page, and urgentEnd at its end.
	urgentPage, urgentEnd chan struct{}
}

// Allocate notes that somebody has touched bytes of a block, which fills any hole under them.
// Call it only after the block list has been loaded.
func (l *Loader) Allocate(block, offset, length int) {
	host := l.Config.hostPage(block)
	for at := offset - offset%host; at < offset+length; at += host {
		l.state(block, at).exists.Store(true)
	}
}

func (l *Loader) isHole(block, offset int) bool {
	return !l.state(block, offset-offset%l.Config.hostPage(block)).exists.Load()
}

// punch makes a hole of whole host pages, and forgets that they were received.
func (l *Loader) punch(block, offset, length int) {
	if host := l.Config.hostPage(block); offset%host != 0 || length%host != 0 || offset+length > l.Config.Size(block) {
		refuse("block %d has no host pages of %d bytes at %#x", block, length, offset)
	}
	clear(l.Memory[block][offset:][:length])
	for at := offset; at < offset+length; at += l.Config.pageSize() {
		state := l.state(block, at)
		state.received.Store(false)
		state.exists.Store(false)
	}
}

// advise empties all memory, whatever it held or had preallocated.
func (l *Loader) advise() {
	l.advised = true
	for block := range l.Memory {
		l.punch(block, 0, l.Config.Size(block))
	}
}

func (l *Loader) beginSwitch() {
	if !l.advised || l.listening {
		refuse("a command of postcopy comes out of turn")
	}
	if l.Switching != nil {
		l.switching.Do(l.Switching)
	}
}

func (l *Loader) discard(data []byte) {
	l.beginSwitch()
	in := newReader(bytes.NewReader(data))
	in.expect("\x00")
	block := l.block(in.name())
	in.expect("\x00")
	for len(in.kept) < len(data) {
		offset, length := in.u64(), in.u64()
		l.punch(block, offset, length)
		for at := offset; at < offset+length; at += l.Config.pageSize() {
			l.state(block, at).discarded = true
		}
	}
}

// listen begins postcopy. QEMU checks no page here, and goes wrong later, when the guest
// touches the page or the link breaks. The model does not wait for such luck.
func (l *Loader) listen() {
	l.beginSwitch()
	var request buffer
	for block, b := range l.Config.Blocks {
		for n := range b.Pages {
			offset := n * l.Config.pageSize()
			switch state := l.state(block, offset); {
			case state.discarded && request == nil:
				request = buffer{}.u64(offset).u32(l.Config.hostPage(block)).name(b.Name)
			case state.discarded:
			case l.isHole(block, offset):
				refuse("page %d of block %q is clean and a hole, so the guest would hang at it", n, b.Name)
			case !state.received.Load():
				refuse("page %d of block %q is clean and not marked as received, so a recovery would fail", n, b.Name)
			}
		}
	}
	l.listening, l.lastBlock = true, -1
	if !l.Config.Preempt {
		return
	}
	l.urgentPage, l.urgentEnd = make(chan struct{}), make(chan struct{})
	l.spawn("preempt channel", l.loadUrgent)
	if request != nil { // a device touches a page as it loads
		l.send(replyRequest, request)
		l.awaitClosed(l.urgentPage)
	}
}

func (l *Loader) loadUrgent() {
	conn, err := l.preempt()
	if err != nil {
		refuse("%w", err)
	}
	arrived := sync.OnceFunc(func() { close(l.urgentPage) })
	in, lastBlock := newReader(conn), -1
	for word := in.u64(); word != flagEOS; word = in.u64() {
		if whole := l.postcopyRecord(in, &lastBlock, word); whole {
			arrived()
		}
	}
	close(l.urgentEnd)
}

// postcopyRecord loads a page into a hole, and says whether that completes a host page.
func (l *Loader) postcopyRecord(in *reader, lastBlock *int, word int) (whole bool) {
	flags, offset := l.locate(in, lastBlock, word)
	block := *lastBlock
	page, _ := l.page(block, offset)
	if !l.isHole(block, offset) {
		refuse("the page at %#x of block %d comes by postcopy, and exists already", offset, block)
	}
	switch flags {
	case flagZero:
		in.expect("\x00")
		clear(page)
	case flagPage:
		in.fill(page)
	default:
		refuse("a RAM record has flags %#x in postcopy", flags)
	}
	if whole = (offset+len(page))%l.Config.hostPage(block) == 0; whole {
		l.Allocate(block, offset, len(page))
	}
	return whole
}

// endPostcopy returns once all pages have come.
func (l *Loader) endPostcopy() {
	if l.Config.Preempt {
		l.awaitClosed(l.urgentEnd)
	}
	l.endRAM()
}
