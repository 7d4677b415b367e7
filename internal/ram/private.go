package ram

import (
	"fmt"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// private is a block that lies in QEMU's own address space. A write faults its pages in
// through QEMU's mapping, so huge pages, NUMA binding and the memory cgroup are QEMU's.
type private struct {
	qemu          *proc.Memory
	address, size uint64
}

var spareRanges = sync.Pool{New: func() any { return new([]proc.Range) }}

func (p *private) Write(pieces []Piece) error {
	ranges := spareRanges.Get().(*[]proc.Range)
	defer spareRanges.Put(ranges)
	*ranges = (*ranges)[:0]
	for _, piece := range pieces {
		*ranges = append(*ranges, proc.Range{Address: p.address + piece.Offset, Data: piece.Data})
	}
	return inQEMU(p.qemu.Write(*ranges))
}

func (p *private) Read(offset uint64, into []byte) error {
	return inQEMU(p.qemu.Read(proc.Range{Address: p.address + offset, Data: into}))
}

// Touch maps the kernel's page of zeros wherever there is no other, which allocates nothing.
func (p *private) Touch(offset, length uint64) error {
	addresses := make([]uint64, 0, length/hostPage+1)
	for at := offset; at < offset+length; at += hostPage - at%hostPage {
		addresses = append(addresses, p.address+at)
	}
	return inQEMU(p.qemu.Touch(addresses))
}

// Settle sees that both ends of the block are still mapped, in a QEMU that lives.
func (p *private) Settle() error {
	return inQEMU(p.qemu.Touch([]uint64{p.address, p.address + p.size - 1}))
}

func (*private) Landed(_, _ uint64) {}
func (*private) Close()             {}

func inQEMU(err error) error {
	if err != nil {
		return fmt.Errorf("the destination QEMU's memory: %w", err)
	}
	return nil
}
