package qemusim

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// Loader is a destination QEMU. It is as strict as one, and has its quirks: it
// starts once all channels have connected, holds them at sync points, and clears
// a multifd zero page only if it has received that page before, or expects postcopy.
type Loader struct {
	// Config is the machine. The loader takes its blocks, page size and channels.
	Config Config
	// Memory is each block.
	Memory [][]byte
	// Loaded, if set, is called after each page record of the main channel.
	Loaded func()
	// RAMEnded, if set, is called where devices begin to load and to use the memory.
	RAMEnded func()
	// Started, if set, is called where the guest would start.
	Started func()
	// Switching, if set, is called before the first page is discarded for postcopy, or
	// before postcopy begins if none is.
	Switching func()
	// Postcopy, if set, is called where it would start with pages yet to come.
	Postcopy func()

	// These are results, to be read after Load. Rest and Devices are as in a [Stream].
	Rest    []byte
	Devices [][]byte
	Replies []byte

	pages        [][]pageState // by block
	main         Conn
	in           *reader
	returnPath   bool
	ignoreShared bool
	packaged     bool
	sections     map[int]string
	lastBlock    int
	ramEnded     sync.Once

	group    *errgroup.Group
	ended    <-chan struct{}
	channels []*channel
	loaded   atomic.Bool
	switchover
}

// Filled returns how many pages of a block the loader has itself stored to before postcopy.
func (l *Loader) Filled(block int) (pages int) {
	for i := range l.pages[block] {
		if l.pages[block][i].filled.Load() {
			pages++
		}
	}
	return pages
}

// Load takes one migration from the connections that accept returns, and closes
// them. accept must return when ctx ends.
func (l *Loader) Load(ctx context.Context, accept func() (Conn, error)) error {
	l.group, ctx = errgroup.WithContext(ctx)
	ctx, end := context.WithCancel(ctx)
	defer end()
	l.sections, l.lastBlock, l.ended = map[int]string{}, -1, ctx.Done()
	l.channels, l.Devices = make([]*channel, l.Config.Multifd), make([][]byte, l.Config.Multifd)
	for _, b := range l.Config.Blocks {
		l.pages = append(l.pages, make([]pageState, b.Pages))
	}
	open := connections{ctx: ctx, open: accept}
	defer open.close()
	conns := make([]Conn, l.Config.firstChannels())
	for i := range conns {
		conn, err := open.next()
		if err != nil {
			return err
		}
		if err := catch(func() { conns[i] = l.secure(conn) }); err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
	}
	l.preempt = open.next
	if l.Config.preemptsFromTheStart() {
		l.preempt = func() (Conn, error) { return conns[l.Config.preemptChannel()], nil }
	}
	// As in QEMU 7.2, the first connection is the main channel.
	l.main, l.in = conns[0], newReader(conns[0])
	for i, conn := range conns[1:][:l.Config.Multifd] {
		if err := catch(func() { l.greet(newReader(conn)) }); err != nil {
			return fmt.Errorf("connection %d: %w", 1+i, err)
		}
	}
	for id, c := range l.channels {
		l.spawn(fmt.Sprint("multifd channel ", id), c.load)
	}
	l.group.Go(func() error {
		err := catch(l.load)
		if l.Rest = l.in.kept; err != nil {
			l.reply(replyShut, 1)
			return fmt.Errorf("main channel: %w", err)
		}
		l.loaded.Store(true)
		l.reply(replyShut, 0)
		end()
		return nil
	})
	return l.group.Wait()
}

// spawn loads a channel beside the main one. Once the guest is loaded, it may end as it likes.
func (l *Loader) spawn(name string, load func()) {
	l.group.Go(func() error {
		if err := catch(load); err != nil && !l.loaded.Load() {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	})
}

// Check says how a finished load differs from the stream, apart from its memory.
func (l *Loader) Check(s *Stream) error {
	if rest := l.restWithoutAdditions(s); !bytes.Equal(rest, s.Rest) {
		return fmt.Errorf("the rest of the stream has %d bytes, want %d, and differs from byte %d on", len(rest), len(s.Rest), sharedPrefix(rest, s.Rest))
	}
	if !slices.EqualFunc(l.Devices, s.Devices, bytes.Equal) {
		return fmt.Errorf("the device state of %d multifd channels is not what was sent", len(s.Devices))
	}
	return nil
}

// restWithoutAdditions takes out what a proxy may add. It may split the first RAM section
// around each of two PINGs. With postcopy, it may add one RAM section for its marks.
func (l *Loader) restWithoutAdditions(s *Stream) []byte {
	opening, closing := buffer{typePart}.u32(s.ramID), buffer{}.u64(flagEOS).u8(typeFooter).u32(s.ramID)
	rest := l.Rest
	for _, value := range []int{pingFence, pingFence + 1} {
		fence := slices.Concat(closing, buffer{typeCommand}.u16(commandPing).u16(4).u32(value), opening)
		rest = bytes.Replace(rest, fence, nil, 1)
	}
	same := sharedPrefix(rest, s.Rest)
	if after, added := bytes.CutPrefix(rest[same:], slices.Concat(opening, closing)); added && s.Postcopy {
		return slices.Concat(rest[:same], after)
	}
	return rest
}

// CheckMemory names the first page of memory that is not the guest's.
func (s *Stream) CheckMemory(memory [][]byte) error {
	for i, want := range s.Memory {
		if !bytes.Equal(memory[i], want) {
			return fmt.Errorf("guest memory differs at page %d of block %q", sharedPrefix(memory[i], want)/s.PageSize, s.Blocks[i].Name)
		}
	}
	return nil
}

func sharedPrefix(a, b []byte) (n int) {
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// secure is the server's side of the stand-in for TLS.
func (l *Loader) secure(conn Conn) Conn {
	if l.Config.Obstacle != TLS {
		return conn
	}
	newReader(conn).expect(tlsHello)
	_, _ = io.WriteString(conn, tlsHello) // the next read tells of a failure
	return scrambled{conn}
}

func (l *Loader) greet(in *reader) {
	in.expect(packetMagic)
	id := int(in.bytes(greetingSize - len(packetMagic))[16])
	if id >= len(l.channels) || l.channels[id] != nil {
		refuse("multifd channel %d is not expected", id)
	}
	l.channels[id] = &channel{Loader: l, id: id, in: in, arrived: make(chan struct{}), released: make(chan struct{}), hasDevice: make(chan struct{})}
}

func (l *Loader) reply(typ, value int) { l.send(typ, buffer{}.u32(value)) }

func (l *Loader) send(typ int, data buffer) {
	if l.returnPath {
		message := buffer{}.u16(typ).u16(len(data)).raw(data)
		l.Replies = append(l.Replies, message...)
		_, _ = l.main.Write(message) // QEMU carries on, too
	}
}

func (l *Loader) load() {
	l.configuration()
	for typ := l.in.u8(); typ != typeEOF; typ = l.in.u8() {
		if typ == typeCommand {
			l.command()
		} else {
			l.section(typ)
		}
	}
	for _, c := range l.channels {
		if l.Config.DeviceState {
			c.awaitDevice()
		}
	}
	if l.listening {
		l.endPostcopy()
	}
	// The end mark commits, whatever becomes of the description.
	_ = catch(func() {
		if l.packaged {
			return
		}
		l.in.u8()
		l.in.blob()
	})
	if l.Started != nil {
		l.Started()
	}
}

func (l *Loader) configuration() {
	l.in.expect(streamMagic + string(rune(typeConfig)))
	l.in.blob()
	for l.in.next(typeSubsection) {
		l.in.u8()
		switch name, _ := l.in.name(), l.in.u32(); name {
		case "configuration/target-page-bits":
			l.in.u32()
		case "configuration/capabilities":
			l.in.expect(string(buffer{}.u32(1).name("x-ignore-shared")))
			l.ignoreShared = true
		case "configuration/uuid":
			l.in.bytes(16)
		case "configuration/future":
			l.in.blob()
		default:
			refuse("unknown subsection %q", name)
		}
	}
}

func (l *Loader) command() {
	start := len(l.in.kept) - 1
	switch number, data := l.in.u16(), l.in.bytes(l.in.u16()); number {
	case commandOpenReturnPath:
		if l.returnPath {
			refuse("the return path is opened twice")
		}
		l.returnPath, l.in.kept = true, l.in.kept[:start]
	case commandPing:
		l.reply(replyPong, int(binary.BigEndian.Uint32(data)))
	case commandAdvise:
		if len(data) > 0 { // otherwise it is for dirty bitmaps alone
			l.advise()
		}
	case commandDiscard:
		l.discard(data)
	case commandListen:
		l.listen()
	case commandPackaged: // its content follows as if it were the stream's
		l.packaged = true
	case commandRun:
		if l.Postcopy != nil {
			l.Postcopy()
		}
	case commandSwitchover, commandUnknown:
	default:
		refuse("unknown command %d", number)
	}
}

func (l *Loader) section(typ int) {
	if typ < typeStart || typ > typeFull {
		refuse("unknown section type %#x", typ)
	}
	id := l.in.u32()
	if typ == typeStart || typ == typeFull {
		l.sections[id] = l.in.name()
		l.in.bytes(4 + 4) // instance, version
	}
	if typ == typeFull && len(l.sections) > 1 && !l.packaged {
		l.endRAM()
	}
	switch name := l.sections[id]; name[strings.LastIndex(name, "/")+1:] {
	case "":
		refuse("section %d has not started", id)
	case "ram":
		if l.ram(); typ == typeEnd && !l.listening {
			l.endRAM()
		}
	case "dirty-bitmap":
		l.bitmap()
	case "vfio":
		l.vfio()
	case "pbs-state":
		l.in.bytes(l.in.u64())
	case "globalstate":
		l.in.bytes(4 + runStateSize)
	default:
		l.in.blob()
	}
	l.in.expect(string(buffer{typeFooter}.u32(id)))
}

func (l *Loader) endRAM() {
	if l.RAMEnded != nil {
		l.ramEnded.Do(l.RAMEnded)
	}
}
