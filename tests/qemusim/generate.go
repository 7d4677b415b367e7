package qemusim

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
)

// mainBuffer is how much QEMU gathers on the main channel before it must write.
const mainBuffer = 32 << 10

// Stream is a whole migration, and what it must come to.
type Stream struct {
	Config
	// Memory is each block at switchover.
	Memory [][]byte
	// Rest is the main channel without its page records, and without the command
	// that opens the return path.
	Rest []byte
	// Devices is the device state of each multifd channel.
	Devices [][]byte

	// PlainPages counts the pages of data before the first compressed one on the main channel.
	// CompressesAtOnce means that it is one, and that only zero pages lie between the two.
	PlainPages       int
	CompressesAtOnce bool

	// Reached, if set, is told of each status that Play comes to.
	Reached func(Status)

	ramID   int
	skipped map[[2]int]bool // by block and offset
	writes  []write
}

// Status is how far a source QEMU has come.
type Status string

// The statuses.
const (
	Stopped Status = "device"
	// Packaged is postcopy from which QEMU still resumes the guest if it fails.
	Packaged Status = "postcopy-device"
	Entered  Status = "postcopy-active"
)

// write is what QEMU hands to a channel at one time. Channel 0 is the main one.
type write struct {
	channel int
	data    []byte
	// settle means that QEMU first waits for the multifd channels to write all they have.
	settle bool
	// spare means that the migration may complete without it.
	spare bool
	// connect means that the channel connects here, and has no data yet.
	connect bool
	// requested means that the data waits until the destination has asked for a page.
	requested bool
	// status, if set, is what QEMU comes to before this write.
	status Status
}

// Skips says whether a page is never sent, because the guest has it free throughout.
func (s *Stream) Skips(block, offset int) bool { return s.skipped[[2]int{block, offset}] }

// Channel returns all the bytes of a channel. 0 is the main one.
func (s *Stream) Channel(index int) (data []byte) {
	for _, w := range s.writes {
		if w.channel == index {
			data = append(data, w.data...)
		}
	}
	return data
}

type generator struct {
	*Stream
	rand  *rand.Rand
	pages []page
	next  int // where the scan for dirty pages stands

	main            buffer // not yet written
	lastBlock       int    // that a record has named
	lastUrgentBlock int    // the same on the preempt channel
	newRecords      bool   // pages go in records of an unknown kind

	hasCompressed bool
	behindPlain   bool // only zero pages have followed the last plain one

	batch   []page // for the next multifd packet
	packets []int  // by channel: how many compressed ones it has had
}

// Generate returns the migration that config describes.
func Generate(config Config) *Stream {
	config.PageSize = config.pageSize()
	g := &generator{Stream: &Stream{Config: config, Devices: make([][]byte, config.Multifd)},
		rand: rand.New(rand.NewPCG(config.Seed, 1)), lastBlock: -1, lastUrgentBlock: -1, packets: make([]int, config.Multifd)}
	g.ramID = 1 + g.rand.IntN(5)
	g.boot()
	g.setUp()
	if g.EntersPostcopy && g.SwitchesEarly {
		g.partOfAPass()
	} else {
		g.passes()
	}
	g.write(g.Dirty)
	if g.EntersPostcopy {
		g.postcopy()
	} else {
		g.complete()
	}
	g.Memory, g.skipped = g.memory(), g.unusedPages()
	return g.Stream
}

func (g *generator) passes() {
	obstacleAt := g.rand.IntN(g.Rounds + 1)
	for round := range g.Rounds + 1 {
		if round > 0 {
			g.write(g.Dirty)
		}
		for range 1 + g.rand.IntN(2) {
			g.iterate(typePart, 1+g.rand.IntN(2*len(g.pages)))
		}
		if round == obstacleAt {
			g.lateObstacle()
		}
	}
}

// partOfAPass leaves at least one page unsent, and may send none.
func (g *generator) partOfAPass() {
	if limit := g.rand.IntN(len(g.pages)); limit > 0 {
		g.iterate(typePart, limit)
	}
	g.lateObstacle()
}

// put adds something other than a page record to the main channel.
func (g *generator) put(b buffer) {
	g.Rest, g.behindPlain = append(g.Rest, b...), false
	g.main = g.main.raw(b)
}

// flush writes the main channel. QEMU does not, after a section's header or footer.
func (g *generator) flush() {
	g.writes = append(g.writes, write{data: g.main})
	g.main = nil
}

func (g *generator) command(number int, data buffer) {
	g.put(buffer{typeCommand}.u16(number).u16(len(data)).raw(data))
	g.flush()
}

func (g *generator) section(typ, id int, name string, version int, body func()) {
	g.instance(typ, id, name, 0, version, body)
}

func (g *generator) instance(typ, id int, name string, instance, version int, body func()) {
	g.put(buffer{}.u8(typ).u32(id))
	if typ == typeStart || typ == typeFull {
		g.put(buffer{}.name(name).u32(instance).u32(version))
	}
	body()
	g.put(buffer{typeFooter}.u32(id))
}

// device adds a section whose layout only the loader knows.
func (g *generator) device(typ, id int, name string, size int) {
	g.section(typ, id, name, 1, func() { g.put(buffer{}.blob(g.noise(size))) })
}

func (g *generator) setUp() {
	for id := range g.Multifd {
		g.writes = append(g.writes, write{channel: 1 + id, data: buffer(packetMagic).padded("", 16).u8(id).padded("", 39)})
	}
	g.configuration()
	if g.ReturnPath {
		g.main = g.main.u8(typeCommand).u16(commandOpenReturnPath).u16(0)
		g.command(commandPing, buffer{}.u32(1))
	}
	switch {
	case g.Postcopy:
		hostPages := 0
		for block := range g.Blocks {
			hostPages |= g.hostPage(block)
		}
		g.command(commandAdvise, buffer{}.u64(hostPages).u64(g.PageSize))
	case g.Bitmaps:
		g.command(commandAdvise, nil)
	}
	if g.Obstacle == EarlyDevice {
		g.device(typeFull, 20, "future-device-early", 100)
	}
	g.sectionsBeforeRAM(typeStart)
	g.section(typeStart, g.ramID, "ram", 4, func() {
		g.blockList()
		if g.syncsByFlush() {
			g.sync(flagFlush)
		}
		g.endOfSection()
	})
	g.sectionsAfterRAM(typeStart)
}

func (g *generator) configuration() {
	subsection := func(name string) buffer { return buffer{typeSubsection}.name("configuration/" + name).u32(1) }
	version := [...]string{QEMU10: "10.0", QEMU10Machine82: "8.2", QEMU10Machine80: "8.0", QEMU72: "7.2"}[g.Style]
	if g.put(buffer(streamMagic).u8(typeConfig)); g.PageSize == 4096 {
		g.put(buffer{}.blob([]byte("pc-q35-" + version)))
	} else {
		g.put(buffer{}.blob([]byte("virt-" + version)))
		g.put(subsection("target-page-bits").u32(bits.TrailingZeros(uint(g.PageSize))))
	}
	if g.Obstacle == IgnoreShared {
		g.put(subsection("capabilities").u32(1).name("x-ignore-shared"))
	}
	if g.chance(20) {
		g.put(subsection("uuid").raw(g.noise(16)))
	}
	if g.Obstacle == UnknownConfig {
		g.put(subsection("future").blob(g.noise(9)))
	}
}

func (g *generator) blockList() {
	g.put(buffer{}.u64(len(g.pages)*g.PageSize | flagBlockList))
	for i, b := range g.Blocks {
		g.put(buffer{}.name(b.Name).u64(g.Size(i)))
		if g.Postcopy && b.Huge {
			g.put(buffer{}.u64(HugePage))
		}
		if g.Obstacle == IgnoreShared {
			g.put(buffer{}.u64(i << 30))
		}
	}
}

// iterate sends up to limit dirty pages in one RAM section. The scan goes on where
// it last stopped, so a section may hold the end of one pass and the start of the next.
func (g *generator) iterate(typ, limit int) {
	g.sectionsBeforeRAM(typ)
	g.section(typ, g.ramID, "", 0, func() {
		for clean := 0; limit > 0 && clean < len(g.pages); {
			if p := &g.pages[g.next]; p.dirty && !g.ignores(p.block) {
				g.send(p)
				limit, clean = limit-1, 0
			} else {
				clean++
			}
			if g.next = (g.next + 1) % len(g.pages); g.next == 0 && g.syncsByFlush() {
				g.sync(flagFlush)
			}
		}
		g.endOfSection()
	})
	g.sectionsAfterRAM(typ)
	if typ == typePart && g.ReturnPath && g.chance(30) {
		g.command(commandPing, buffer{}.u32(1000+len(g.writes))) // clear of the values that have a meaning
	}
}

func (g *generator) endOfSection() {
	if g.Multifd > 0 && !g.syncsByFlush() {
		g.sync(flagEOS)
		return
	}
	g.put(buffer{}.u64(flagEOS))
	g.flush()
}

func (g *generator) send(p *page) {
	var delta []byte
	if g.XBZRLE && p.data != nil && p.sent != nil {
		delta = EncodeDelta(p.sent, p.data)
	}
	switch {
	case g.Multifd > 0 && (p.data != nil || g.Style == QEMU10):
		g.queue(*p)
	case p.data != nil && g.Obstacle == CompressedPages && p.block == g.lastBlock: // QEMU sends a block's first page as it is
		g.main = g.record(g.main, &g.lastBlock, *p, flagCompressed).blob(p.data)
		if !g.hasCompressed {
			g.hasCompressed, g.CompressesAtOnce = true, g.PlainPages == 1 && g.behindPlain
		}
	case p.data != nil && g.newRecords:
		g.main = g.record(g.main, &g.lastBlock, *p, flagUnknown).blob(p.data)
	case len(delta) > 0 && len(delta) < g.PageSize:
		g.main = g.record(g.main, &g.lastBlock, *p, flagDelta).u8(1).u16(len(delta)).raw(delta)
	default:
		g.main = g.plainRecord(g.main, &g.lastBlock, *p)
		if p.data != nil && !g.hasCompressed {
			g.PlainPages, g.behindPlain = g.PlainPages+1, true
		}
	}
	p.dirty, p.sent = false, p.data
	g.spill()
}

// spill writes the main channel's buffer if that is full, even in the middle of a record.
func (g *generator) spill() {
	if len(g.main) >= mainBuffer {
		rest := buffer{}.raw(g.main[mainBuffer:])
		g.main = g.main[:mainBuffer]
		g.flush()
		g.main = rest
	}
}

// record appends the head of a record to a channel that has last named lastBlock.
func (g *generator) record(to buffer, lastBlock *int, p page, flags int) buffer {
	if p.block == *lastBlock {
		return to.u64(p.offset | flags | flagContinue)
	}
	*lastBlock = p.block
	return to.u64(p.offset | flags).name(g.Blocks[p.block].Name)
}

func (g *generator) plainRecord(to buffer, lastBlock *int, p page) buffer {
	if p.data == nil {
		return g.record(to, lastBlock, p, flagZero).u8(0)
	}
	return g.record(to, lastBlock, p, flagPage).raw(p.data)
}

func (g *generator) lateObstacle() {
	switch g.Obstacle {
	case UnknownCommand:
		g.command(commandUnknown, g.noise(5))
	case UnknownRecord:
		g.newRecords = true
	}
}

func (g *generator) reach(status Status) { g.writes = append(g.writes, write{status: status}) }

// devices adds the state of the devices, and the run state last.
func (g *generator) devices() {
	state := map[bool]string{false: "running", true: "paused"}[g.Paused]
	g.device(typeFull, 30, "cpu", g.rand.IntN(pick(g.rand, 100, 5000, 40000)))
	g.vfioConfigurations()
	g.section(typeFull, 31, "globalstate", 1, func() { g.put(buffer{}.u32(len(state)+1).padded(state, runStateSize)) })
}

func (g *generator) stop() {
	g.reach(Stopped)
	if g.Style == QEMU10 {
		g.command(commandSwitchover, nil)
	}
}

func (g *generator) complete() {
	g.stop()
	// QEMU's threads for the devices run beside the one that sends the last pages.
	devicesFirst := g.DeviceState && g.chance(50)
	if devicesFirst {
		g.deviceState()
	}
	if g.Obstacle == NoEnd {
		g.iterate(typePart, len(g.pages)+1)
	} else {
		g.iterate(typeEnd, len(g.pages)+1)
	}
	if g.DeviceState && !devicesFirst {
		g.deviceState()
	}
	g.devices()
	g.put(buffer{typeEOF, typeDescription}.blob(fmt.Appendf(nil, `{"page_size": %d, "devices": [{"name": "cpu"}, {"name": "globalstate", "fields": []}]}`, g.PageSize)))
	g.flush()
}
