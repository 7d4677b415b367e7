package stream

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// Kind says what a [Record] is.
type Kind uint8

// The kinds of record.
const (
	Preamble  Kind = iota + 1 // the header, the configuration, or a command before the first section
	Command                   // a later command, or anything else to which the destination may reply
	Framing                   // anything else that is understood and is not about RAM
	BlockList                 // the list of RAM blocks, now in [Parser.Blocks]
	Page                      // one page, in Data
	Zero                      // one page of zeros
	Delta                     // an XBZRLE change to one page, in Data
	Flush                     // a multifd sync point inside a RAM section
	Pause                     // the end of one part of the RAM section; more follow
	End                       // the end of the RAM section; device state follows
	Opaque                    // nothing from here on can be parsed; Raw is empty
	Package                   // postcopy begins; the devices follow as Framing, and then all is Opaque
	Discard                   // a command before the Package, by which the destination drops pages that are out of date
)

// Record is one piece of the main channel. Its slices alias the parsed buffer.
type Record struct {
	Kind Kind
	// Sync is set where each multifd channel has a matching SYNC packet.
	Sync bool
	// Block indexes [Parser.Blocks], and Offset lies in it. Both are set for
	// Page, Zero and Delta.
	Block  int
	Offset uint64
	// Raw is the whole record, and Data its end.
	Raw, Data []byte
}

// Block is an entry of the block list.
type Block struct {
	Name string
	Size uint64
}

// Facts is what a stream has told about itself so far.
type Facts struct {
	Machine      string
	PageSize     int    // 0 if the stream does not tell; it may do so as late as in the block list
	IgnoreShared bool   // x-ignore-shared: shared blocks are listed but not sent
	ReturnPath   bool   // the source reads replies
	Postcopy     bool   // the source may switch to postcopy, for RAM or for dirty bitmaps
	PostcopyRAM  bool   // it may for RAM, so the destination must know which pages it has
	Stopped      bool   // the source has stopped the guest for switchover
	Opaque       string // why parsing has ended, once it has
	// OpaqueBetweenSections means that it has ended where a section may begin.
	OpaqueBetweenSections bool
}

type state uint8

const (
	inHeader state = iota
	betweenSections
	inRAM
	inBitmaps
	inVFIO
	inBackupState
	inHashTable
	inHashEntries
	inAttributes
	inData
	atFooter
	afterPackage
	opaque
)

// Parser reads the main channel. The zero value is at the start of a stream.
type Parser struct {
	// FollowPostcopy makes the parser go on until postcopy begins. Without it, a
	// stream is opaque from where it says that RAM may come by postcopy.
	FollowPostcopy bool

	facts  Facts
	blocks blockList
	state  state

	bodies      map[uint32]state // how to read each started section, by id
	sectionID   uint32
	sectionType uint8
	lastBlock   int  // 1 + the block that CONTINUE refers to
	syncByFlush bool // START had a FLUSH, so EOS is no sync point
	ramEnded    bool
	dataBytes   uint64 // of a device or a package, yet to pass
	afterData   state
}

// Facts returns what the stream has told so far.
func (p *Parser) Facts() Facts { return p.facts }

// Blocks returns the block list, or nil before its record. Do not modify it.
func (p *Parser) Blocks() []Block { return p.blocks.entries }

// Next parses the record at the start of buf, which the caller then advances by
// len(Raw). The only error is [ErrShort], which leaves the parser as it was.
func (p *Parser) Next(buf []byte) (Record, error) {
	c := cursor{buf: buf[:min(len(buf), MaxRecord)]}
	var r Record
	switch p.state {
	case inHeader:
		r = p.header(&c)
	case betweenSections:
		r = p.section(&c)
	case inRAM:
		r = p.ramRecord(&c)
	case inBitmaps:
		r = p.bitmapRecord(&c)
	case inVFIO:
		r = p.vfioRecord(&c)
	case inBackupState:
		r = p.backupState(&c)
	case inHashTable:
		r = p.hashTableHeader(&c)
	case inHashEntries:
		r = p.hashEntries(&c)
	case inAttributes:
		r = p.attributesRecord(&c)
	case inData:
		r = p.data(&c)
	case atFooter:
		r = p.footer(&c)
	case afterPackage:
		// The next byte shows that the source has got past sending the package.
		if c.peek(); !c.short {
			r = p.giveUp("postcopy has begun")
		}
	case opaque:
		r.Kind = Opaque
	}
	switch {
	case c.short && len(buf) >= MaxRecord:
		return p.giveUp("a record is longer than %d bytes", MaxRecord), nil
	case c.short:
		return Record{}, ErrShort
	case r.Kind != Opaque:
		r.Raw = c.consumed()
	}
	return r, nil
}

func (p *Parser) giveUp(format string, args ...any) Record {
	p.facts.OpaqueBetweenSections = p.state == betweenSections
	p.state = opaque
	p.facts.Opaque = fmt.Sprintf(format, args...)
	return Record{Kind: Opaque}
}

func (p *Parser) section(c *cursor) Record {
	switch typ := c.u8(); {
	case c.short:
		return Record{}
	case typ == sectionCommand:
		return p.command(c)
	case typ == sectionStart || typ == sectionFull:
		return p.firstSection(c, typ)
	case typ == sectionPart || typ == sectionEnd:
		return p.laterSection(c, typ)
	default:
		return p.giveUp("the stream has a section of unknown type %#x", typ)
	}
}

func (p *Parser) command(c *cursor) Record {
	number := c.u16()
	data := c.take(int(c.u16()))
	if c.short {
		return Record{}
	}
	switch {
	case number == cmdOpenReturnPath:
		p.facts.ReturnPath = true
	case number == cmdPing:
	case number == cmdSwitchoverStart:
		p.facts.Stopped = true
	case number == cmdPostcopyDiscard && p.followsPostcopy():
		p.facts.Stopped = true
		return Record{Kind: Discard}
	case number == cmdPostcopyAdvise:
		// An empty one concerns dirty bitmaps only, and discards no RAM.
		p.facts.Postcopy, p.facts.PostcopyRAM = true, len(data) > 0
		if p.facts.PostcopyRAM && (!p.FollowPostcopy || p.facts.IgnoreShared) {
			return p.giveUp("postcopy is enabled, so QEMU must load each page itself")
		}
	case number == cmdPackaged && len(data) == 4 && p.followsPostcopy():
		p.facts.Stopped = true
		p.passOver(uint64(binary.BigEndian.Uint32(data)), afterPackage)
		return Record{Kind: Package}
	default:
		return p.giveUp("the stream has command %d", number)
	}
	if p.bodies == nil {
		return Record{Kind: Preamble}
	}
	return Record{Kind: Command}
}

func (p *Parser) followsPostcopy() bool { return p.FollowPostcopy && p.facts.Postcopy }

// isSettingUp says whether no section has been continued yet.
func (p *Parser) isSettingUp() bool {
	return p.sectionType != sectionPart && p.sectionType != sectionEnd
}

func (p *Parser) firstSection(c *cursor, typ uint8) Record {
	id, name, instance, version := c.u32(), c.str8(), c.u32(), c.u32()
	if c.short {
		return Record{}
	}
	var body state
	switch {
	case p.facts.PageSize == 0 && (p.facts.Machine != ambiguousMachine || string(name) != "ram"):
		return p.lacksPageSize()
	case typ == sectionFull && p.isSettingUp() && version == virtioMemVersion && bytes.HasSuffix(name, virtioMemEarly):
		return p.virtioMem(c, id)
	case typ == sectionFull:
	case isVFIO(name) && version == vfioVersion:
		body = inVFIO
	case instance != 0:
	case string(name) == "ram" && version == ramVersion:
		body = inRAM
	case string(name) == "dirty-bitmap" && version == bitmapVersion:
		body = inBitmaps
	case string(name) == backupStateName && version == backupStateVersion:
		body = inBackupState
	case string(name) == hashTableName && version == hashTableVersion:
		body = inHashTable
	case string(name) == attributesName && version == attributesVersion:
		body = inAttributes
	}
	for known, kind := range p.bodies {
		if known == id || kind == body && body != inVFIO { // only devices come several times
			body = 0
		}
	}
	if body == 0 {
		return p.giveUp("the stream has a section %q that the proxy cannot parse", name)
	}
	if len(p.bodies) == maxSections {
		return p.giveUp("the stream starts more than %d sections", maxSections)
	}
	if p.bodies == nil {
		p.bodies = map[uint32]state{}
	}
	p.bodies[id] = body
	p.state, p.sectionID, p.sectionType = body, id, typ
	return Record{Kind: Framing}
}

func (p *Parser) laterSection(c *cursor, typ uint8) Record {
	id := c.u32()
	if c.short {
		return Record{}
	}
	body, ok := p.bodies[id]
	if !ok {
		return p.giveUp("section %d continues without having started", id)
	}
	if body == inBackupState {
		return p.giveUp("the section %q goes on after its start", backupStateName)
	}
	p.facts.Stopped = p.facts.Stopped || typ == sectionEnd
	p.state, p.sectionID, p.sectionType = body, id, typ
	return Record{Kind: Framing}
}

func (p *Parser) footer(c *cursor) Record {
	if p.ramEnded && !p.followsPostcopy() { // postcopy for dirty bitmaps begins after RAM's end
		return p.giveUp("device state has no lengths")
	}
	typ, id := c.u8(), c.u32()
	if c.short {
		return Record{}
	}
	if typ != sectionFooter || id != p.sectionID {
		return p.giveUp("section %d has no footer", p.sectionID)
	}
	p.state = betweenSections
	return Record{Kind: Framing}
}

// passOver makes the next n bytes Framing, whatever they look like, and goes on in the state next.
func (p *Parser) passOver(n uint64, next state) {
	p.state, p.dataBytes, p.afterData = inData, n, next
	if n == 0 {
		p.state = next
	}
}

// data passes over bytes whose length is known, as many at a time as there are.
func (p *Parser) data(c *cursor) Record {
	n := min(p.dataBytes, uint64(max(len(c.buf), 1)))
	if c.take(int(n)); c.short {
		return Record{}
	}
	if p.dataBytes -= n; p.dataBytes == 0 {
		p.state = p.afterData
	}
	return Record{Kind: Framing}
}
