package proc

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// maxVectors is the kernel's limit on the ranges of one call.
const maxVectors = 1024

// ErrDied is what an access to a process's memory returns once that has exited.
var ErrDied = errors.New("the process has exited")

// Range is bytes of this process, and their place in another.
type Range struct {
	Address uint64
	Data    []byte
}

// Memory reaches into another process. Any goroutine may use it.
//
// The kernel's calls take a pid, which a later process may have. Two checks keep a write
// from landing there. The pidfd is polled just before each call. And each call begins with
// the unused byte at the top of the stack, whose address the kernel draws at random for each
// process: a call stops at its first range that is not mapped.
type Memory struct {
	process *Process
	anchor  Range
	policy  *policy // nil if this process allocates as the other does
}

// Memory returns access to the process's memory, which lasts until Close. It fails
// without the right to trace the process.
func (p *Process) Memory() (*Memory, error) {
	if p == nil {
		return nil, errors.New("the process cannot be opened")
	}
	all := p.pid.mappings()
	stack := slices.IndexFunc(all, func(m *procfs.ProcMap) bool { return m.Pathname == "[stack]" })
	if stack < 0 {
		return nil, errors.New("its mappings cannot be read")
	}
	m := &Memory{process: p, anchor: Range{uint64(all[stack].EndAddr) - 1, make([]byte, 1)}, policy: p.pid.policy()}
	return m, m.Read(m.anchor)
}

// Read fills a range from the other process.
func (m *Memory) Read(r Range) error {
	v := spareVectors.Get().(*vectors)
	defer spareVectors.Put(v)
	v.reset()
	v.add(r)
	return m.call(unix.ProcessVMReadv, v)
}

// Write copies the ranges to the other process, in one call where they fit. Pages that it
// allocates come from the NUMA nodes that the process's own would.
func (m *Memory) Write(ranges []Range) error {
	v := spareVectors.Get().(*vectors)
	defer spareVectors.Put(v)
	return m.policy.apply(func() error {
		for part := range slices.Chunk(ranges, maxVectors-1) {
			v.reset()
			v.add(m.anchor)
			for _, r := range part {
				v.add(r)
			}
			if err := m.call(unix.ProcessVMWritev, v); err != nil {
				return err
			}
		}
		return nil
	})
}

// Touch has the other process's page tables map each address, as a load by it would.
func (m *Memory) Touch(addresses []uint64) error {
	v := spareVectors.Get().(*vectors)
	defer spareVectors.Put(v)
	return m.policy.apply(func() error {
		for part := range slices.Chunk(addresses, maxVectors) {
			v.reset()
			for i, address := range part {
				v.add(Range{address, v.sink[i : i+1]})
			}
			if err := m.call(unix.ProcessVMReadv, v); err != nil {
				return err
			}
		}
		return nil
	})
}

func (m *Memory) call(transfer func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), v *vectors) error {
	if m.process.exited() {
		return ErrDied
	}
	n, err := transfer(int(m.process.pid), v.local, v.remote, 0)
	switch {
	case err == nil && n == v.size:
		return nil
	case m.process.Died():
		return ErrDied
	case err != nil && !errors.Is(err, unix.EFAULT):
		return err
	}
	return fmt.Errorf("only %d of %d bytes could be reached: the memory is unmapped, or the host has no more of its kind", max(n, 0), v.size)
}

// vectors are the arguments of one access to another process.
type vectors struct {
	local  []unix.Iovec
	remote []unix.RemoteIovec
	size   int
	sink   [maxVectors]byte // takes bytes that are read only for their page faults
}

var spareVectors = sync.Pool{New: func() any { return new(vectors) }}

func (v *vectors) reset() { v.local, v.remote, v.size = v.local[:0], v.remote[:0], 0 }

func (v *vectors) add(r Range) {
	local := unix.Iovec{Base: &r.Data[0]}
	local.SetLen(len(r.Data))
	v.local = append(v.local, local)
	v.remote = append(v.remote, unix.RemoteIovec{Base: uintptr(r.Address), Len: len(r.Data)})
	v.size += len(r.Data)
}
