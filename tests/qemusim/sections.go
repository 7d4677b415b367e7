package qemusim

import "fmt"

// The ids of the sections beside RAM's. VFIO devices count up from theirs.
const (
	idBackups = 9
	idBitmaps = 10
	idUnknown = 11
	idVFIO    = 12
)

// sectionsBeforeRAM and sectionsAfterRAM are the other iterative sections of one turn.
func (g *generator) sectionsBeforeRAM(typ int) {
	if g.OthersFirst {
		g.backups(typ)
		g.vfioDevices(typ)
	}
}

func (g *generator) sectionsAfterRAM(typ int) {
	g.bitmaps(typ)
	if !g.OthersFirst {
		g.backups(typ)
		g.vfioDevices(typ)
	}
	g.unknownSection(typ)
}

func (g *generator) unknownSection(typ int) {
	if g.Obstacle == UnknownSection {
		g.device(typ, idUnknown, "future-iterative-device", g.rand.IntN(3000))
	}
}

func (g *generator) bitmaps(typ int) {
	if g.Bitmaps {
		g.section(typ, idBitmaps, "dirty-bitmap", 1, func() { g.bitmap(typ) })
	}
}

func (g *generator) bitmap(typ int) {
	if typ == typeStart {
		g.put(buffer{bitmapStart | bitmapDevice | bitmapName}.name("disk0").name("backup").u32(65536).u8(1))
	} else {
		size := g.rand.IntN(2000)
		g.put(buffer{bitmapBits}.u64(0).u32(128).u64(size).raw(g.noise(size)))
		g.put(buffer{bitmapBits | bitmapZeroes}.u64(128).u32(128))
	}
	if typ == typeEnd {
		g.put(buffer{bitmapComplete})
	}
	g.put(buffer{bitmapEOS})
}

// backups adds Proxmox's section, which only ever starts.
func (g *generator) backups(typ int) {
	if g.Proxmox && typ == typeStart {
		size := pick(g.rand, 0, 16, g.rand.IntN(3000))
		g.section(typ, idBackups, "pbs-state", 1, func() { g.put(buffer{}.u64(size).raw(g.noise(size))) })
	}
}

// vfioSection adds a section of a device. The first has a path, and the others only numbers.
func (g *generator) vfioSection(typ, device int, body func()) {
	if device == 0 {
		g.section(typ, idVFIO, fmt.Sprintf("0000:00:%02x.0/vfio", 3+g.Seed%8), 1, body)
	} else {
		g.instance(typ, idVFIO+device, "vfio", device-1, 1, body)
	}
}

func (g *generator) vfioDevices(typ int) {
	for device := range g.VFIO {
		g.vfioSection(typ, device, func() { g.vfio(typ) })
	}
}

func (g *generator) vfio(typ int) {
	data := func(size int) { g.put(buffer{}.tag(vfioData).u64(size).raw(g.noise(size))) }
	last := vfioEnd
	switch {
	case typ == typeStart:
		g.put(buffer{}.tag(vfioSetUp))
	case typ == typeEnd && g.DeviceState: // it goes by multifd
	case typ == typeEnd:
		for range g.rand.IntN(3) {
			data(1 + g.rand.IntN(pick(g.rand, 100, 3000, 90000)))
		}
	case g.chance(60):
		data(1 + g.rand.IntN(pick(g.rand, 100, 3000, 3000, 90000)))
	case g.Style == QEMU72:
		data(0)
	case g.chance(50):
		last = vfioInitialSent
	}
	g.put(buffer{}.tag(last))
}

// vfioConfigurations adds what only the loader knows the length of.
func (g *generator) vfioConfigurations() {
	for device := range g.VFIO {
		g.vfioSection(typeFull, device, func() { g.put(buffer{}.tag(vfioConfiguration).blob(g.noise(256)).tag(vfioEnd)) })
	}
}

func (l *Loader) bitmap() {
	for flags := l.in.u8(); flags != bitmapEOS; flags = l.in.u8() {
		if flags&bitmapStart != 0 {
			l.in.name()
			l.in.name()
			l.in.bytes(4 + 1)
		}
		if flags&bitmapBits != 0 {
			if l.in.bytes(8 + 4); flags&bitmapZeroes == 0 {
				l.in.bytes(l.in.u64())
			}
		}
	}
}

func (l *Loader) vfio() {
	for {
		l.in.expect(vfioPrefix)
		switch tag := l.in.u8(); tag {
		case vfioData:
			l.in.bytes(l.in.u64())
			continue
		case vfioConfiguration:
			l.in.blob()
			fallthrough
		case vfioSetUp:
			l.in.expect(string(buffer{}.tag(vfioEnd)))
		case vfioEnd, vfioInitialSent:
		default:
			refuse("a VFIO device has the tag %d", tag)
		}
		return
	}
}
