package qemusim

import "slices"

// rangesInADiscard is the most that QEMU puts into one command.
const rangesInADiscard = 12

// postcopy ends the migration with the guest running at the destination.
func (g *generator) postcopy() {
	if g.Preempt && !g.preemptsFromTheStart() {
		g.writes = append(g.writes, write{channel: g.preemptChannel(), connect: true})
	}
	// From QEMU 10.1 on, one more section sees to it that multifd has delivered all its pages.
	if g.Multifd > 0 || g.Style != QEMU72 && g.chance(50) {
		g.section(typePart, g.ramID, "", 0, func() {
			if g.syncsByFlush() {
				g.sync(flagFlush)
			}
			g.endOfSection()
		})
	}
	g.stop()
	g.vfioDevices(typeEnd)
	g.unknownSection(typeEnd)

	missing := g.dirtyHostPages()
	g.discard(missing)
	g.command(commandPing, buffer{}.u32(2))
	g.lastBlock = -1
	if g.Preempt && len(missing) > 0 { // the devices need it to load
		g.urgent(missing[0])
		g.writes[len(g.writes)-1].requested = true
		missing = missing[1:]
	}
	g.packageDevices()
	g.command(commandPing, buffer{}.u32(4))
	g.reach(Packaged)
	first := min(1, len(missing))
	g.postcopySection(typePart, missing[:first])
	g.reach(Entered)
	g.postcopySection(typeEnd, missing[first:])
	g.put(buffer{typeEOF})
	g.flush()
	if g.Preempt {
		g.writes = append(g.writes, write{channel: g.preemptChannel(), data: buffer{}.u64(flagEOS)})
	}
}

// dirtyHostPages returns each host page that has a dirty page. The destination can fill a
// host page only as a whole, so all of it is sent again.
func (g *generator) dirtyHostPages() (dirty [][]page) {
	for rest := g.pages; len(rest) > 0; {
		host := rest[:g.hostPage(rest[0].block)/g.PageSize]
		rest = rest[len(host):]
		if slices.ContainsFunc(host, func(p page) bool { return p.dirty }) {
			dirty = append(dirty, host)
		}
	}
	return dirty
}

// discard tells the destination to drop host pages. A block that is clean has no command.
func (g *generator) discard(hostPages [][]page) {
	type span struct{ start, length int }
	spans := make([][]span, len(g.Blocks))
	for _, host := range hostPages {
		block, next := host[0].block, span{host[0].offset, len(host) * g.PageSize}
		if last := len(spans[block]) - 1; last >= 0 && spans[block][last].start+spans[block][last].length == next.start {
			spans[block][last].length += next.length
		} else {
			spans[block] = append(spans[block], next)
		}
	}
	for block, b := range g.Blocks {
		for some := range slices.Chunk(spans[block], rangesInADiscard) {
			data := buffer{0}.name(b.Name).u8(0)
			for _, s := range some {
				data = data.u64(s.start).u64(s.length)
			}
			g.command(commandDiscard, data)
		}
	}
}

func (g *generator) packageDevices() {
	ping := func(value int) buffer { return buffer{typeCommand}.u16(commandPing).u16(4).u32(value) }
	g.put(buffer{typeCommand}.u16(commandPackaged).u16(4).u32(0))
	inMain, inRest := len(g.main), len(g.Rest)
	g.put(buffer{typeCommand}.u16(commandListen).u16(0))
	g.devices()
	g.put(ping(3).raw(ping(pingPackageLoaded)).u8(typeCommand).u16(commandRun).u16(0))
	length := buffer{}.u32(len(g.main) - inMain)
	copy(g.main[inMain-4:], length)
	copy(g.Rest[inRest-4:], length)
	g.flush()
}

// postcopySection sends host pages. It uses neither multifd nor deltas, and is no sync point.
func (g *generator) postcopySection(typ int, hostPages [][]page) {
	g.section(typ, g.ramID, "", 0, func() {
		for _, host := range hostPages {
			if g.Preempt && g.chance(20) { // as if the guest had asked for it
				g.urgent(host)
				continue
			}
			for _, p := range host {
				g.main = g.plainRecord(g.main, &g.lastBlock, p)
				g.spill()
			}
		}
		g.put(buffer{}.u64(flagEOS))
		g.flush()
	})
	g.bitmaps(typ)
}

// urgent sends a host page on the preempt channel, which has a last block of its own.
func (g *generator) urgent(host []page) {
	var records buffer
	for _, p := range host {
		records = g.plainRecord(records, &g.lastUrgentBlock, p)
	}
	g.writes = append(g.writes, write{channel: g.preemptChannel(), data: records})
}
