package qemusim

// queue adds a page to the next multifd packet, which holds pages of one block.
func (g *generator) queue(p page) {
	if len(g.batch) > 0 && (g.batch[0].block != p.block || len(g.batch) == g.packetSlots() || g.chance(8)) {
		g.packet(g.rand.IntN(g.Multifd), 0)
	}
	g.batch = append(g.batch, p)
}

// sync ends an epoch on every multifd channel, and then with a marker on the main one.
func (g *generator) sync(marker int) {
	last := g.rand.IntN(g.Multifd)
	inSync := len(g.batch) > 0 && g.Style == QEMU72 && g.chance(50)
	if inSync {
		g.packet(last, packetSync)
	} else if len(g.batch) > 0 {
		g.packet(last, 0)
	}
	for channel := range g.Multifd {
		if !inSync || channel != last {
			g.packet(channel, packetSync)
		}
	}
	g.put(buffer{}.u64(marker))
	g.flush()
	g.writes[len(g.writes)-1].settle = true
	if inSync {
		g.packet(last, 0)
		g.writes[len(g.writes)-1].spare = true
	}
}

// packet sends the queued pages, which may be none.
func (g *generator) packet(channel, flags int) {
	var name string
	var normal, zero buffer
	var payload [][]byte
	for _, p := range g.batch {
		if name = g.Blocks[p.block].Name; p.data == nil {
			zero = zero.u64(p.offset)
		} else {
			normal, payload = normal.u64(p.offset), append(payload, p.data)
		}
	}
	size, allocated := len(payload)*g.PageSize, g.packetSlots()
	if g.Obstacle == CompressedPackets && len(g.batch) > 0 {
		if flags |= packetZlib; size > 0 {
			// A count stands in for the compressor's state: no packet may go missing.
			g.packets[channel]++
			size, payload = size+4, append([][]byte{buffer{}.u32(g.packets[channel])}, payload...)
		}
	}
	claimed, offsets := size, normal.raw(zero)
	if len(g.batch) == 0 && g.Style == QEMU72 { // left over from an earlier packet
		name, claimed, offsets = "stale", g.PageSize, buffer{}.u64(1<<40)
	} else if len(g.batch) == 0 {
		allocated = 0
	}
	b := make(buffer, 0, 320+8*g.packetSlots()+size).text(packetMagic).u32(flags)
	b = b.u32(allocated).u32(len(normal) / 8).u32(claimed).u64(len(g.writes)).u32(len(zero) / 8)
	b = b.padded("", 28).padded(name, nameField).padded(string(offsets), 8*g.packetSlots())
	for _, piece := range payload {
		b = b.raw(piece)
	}
	g.writes, g.batch = append(g.writes, write{channel: 1 + channel, data: b}), nil
}

// deviceState sends one packet of device state on each multifd channel.
func (g *generator) deviceState() {
	for channel := range g.Multifd {
		g.Devices[channel] = g.noise(1 + g.rand.IntN(20000))
		b := buffer(packetMagic).u32(packetDevice).padded("vfio", nameField).u32(0).blob(g.Devices[channel])
		g.writes = append(g.writes, write{channel: 1 + channel, data: b})
	}
}
