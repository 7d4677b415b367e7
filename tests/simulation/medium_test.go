package simulation

import (
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/ram"
)

// privateMedium is memory that only the destination proxy's CPU can reach. The system calls
// by which a real one does that are tested with real QEMUs.
type privateMedium []byte

func (m privateMedium) Write(pieces []ram.Piece) error {
	for _, p := range pieces {
		copy(m[p.Offset:], p.Data)
	}
	return nil
}

func (m privateMedium) Read(offset uint64, into []byte) error {
	copy(into, m[offset:])
	return nil
}

func (privateMedium) Landed(_, _ uint64)      {}
func (privateMedium) Touch(_, _ uint64) error { return nil }
func (privateMedium) Settle() error           { return nil }
func (privateMedium) Close()                  {}

// accessCounts is what the destination proxy has done with the guest's memory.
type accessCounts struct {
	open       atomic.Int64 // media
	afterClose atomic.Int64 // accesses
	private    atomic.Int64 // bytes written to private blocks
	// These count from the source's first page on: the bytes read, and the pages among
	// them that the stream never sends.
	read, readUnsent atomic.Int64
}

// watchedMedium counts the accesses to a block. As in a kernel, each of them fills the holes
// that it meets.
type watchedMedium struct {
	ram.Medium
	ram    *guestRAM
	block  int
	closed atomic.Bool
}

func (r *guestRAM) watch(block int, medium ram.Medium) ram.Medium {
	r.access.open.Add(1)
	return &watchedMedium{Medium: medium, ram: r, block: block}
}

func (m *watchedMedium) note(offset, length uint64) {
	if m.closed.Load() {
		m.ram.access.afterClose.Add(1)
	}
	m.ram.world.loader.Allocate(m.block, int(offset), int(length))
}

func (m *watchedMedium) Write(pieces []ram.Piece) error {
	for _, p := range pieces {
		m.note(p.Offset, uint64(len(p.Data)))
		if m.ram.world.Guest.Blocks[m.block].Private {
			m.ram.access.private.Add(int64(len(p.Data)))
		}
	}
	return m.Medium.Write(pieces)
}

func (m *watchedMedium) Read(offset uint64, into []byte) error {
	m.note(offset, uint64(len(into)))
	if w := m.ram.world; w.source.Direct.Load()+w.source.Zero.Load() > 0 {
		m.ram.access.read.Add(int64(len(into)))
		for at := 0; at < len(into); at += w.stream.PageSize {
			if w.stream.Skips(m.block, int(offset)+at) {
				m.ram.access.readUnsent.Add(1)
			}
		}
	}
	return m.Medium.Read(offset, into)
}

func (m *watchedMedium) Landed(offset, length uint64) {
	m.note(offset, length)
	m.Medium.Landed(offset, length)
}

func (m *watchedMedium) Touch(offset, length uint64) error {
	m.note(offset, length)
	return m.Medium.Touch(offset, length)
}

func (m *watchedMedium) Close() {
	m.Medium.Close()
	if !m.closed.Swap(true) {
		m.ram.access.open.Add(-1)
	}
}
