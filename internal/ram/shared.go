package ram

import (
	"context"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/ramblocks"
)

const (
	// faultAround is how much of a file's cached pages the kernel maps at one fault.
	faultAround = 64 << 10
	// tendInterval lets some frames gather for one round of tend.
	tendInterval = 5 * time.Millisecond
	// maxLanded bounds the ranges that wait for it. Those beyond cost the guest a fault.
	maxLanded = 1 << 16
	// hostPage is the least that the host maps.
	hostPage = 4096
)

// shared is a block whose file this process has mapped.
type shared struct {
	*ramblocks.Block
	qemu     *proc.Memory // nil without the right to it
	postcopy bool
	resident bool // all its pages exist, in memory that has no disk behind it

	stop    context.CancelFunc
	tending sync.WaitGroup

	state  notify.Cond // guards landed
	landed []ramblocks.Extent
}

// Mapped takes over a shared block. qemu may be nil.
func Mapped(block *ramblocks.Block, qemu *proc.Process, postcopy bool) Found {
	ctx, stop := context.WithCancel(context.Background())
	s := &shared{Block: block, postcopy: postcopy, resident: block.Resident() && block.Pinnable(), stop: stop}
	if block.Address != 0 { // otherwise the memory is no mapping of QEMU's file
		if memory, err := qemu.Memory(); err == nil {
			s.qemu = memory
		}
		s.tending.Go(func() { s.tend(ctx) })
	}
	return Found{Medium: s, Shared: block, Extents: block.Extents, Fresh: block.Unnamed}
}

func (s *shared) Write(pieces []Piece) error {
	for _, p := range pieces {
		if !s.resident && len(p.Data) >= hostPage && s.Fill(p.Offset, p.Data) {
			continue
		}
		target := s.Memory[p.Offset:][:len(p.Data)]
		s.populate(target)
		copy(target, p.Data)
	}
	return nil
}

// populate maps a range in few steps, which beats a fault for each page.
func (s *shared) populate(target []byte) {
	const worthACall = 4 * hostPage
	if s.resident {
		// A load maps its neighbours as well, and writable too.
		for at := 0; at < len(target); at += faultAround {
			runtime.KeepAlive(target[at])
		}
	} else if len(target) >= worthACall {
		_ = unix.Madvise(target, unix.MADV_POPULATE_WRITE) // the copy meets the same failure
	}
}

func (s *shared) Read(offset uint64, into []byte) error {
	copy(into, s.Memory[offset:])
	return nil
}

func (s *shared) Touch(offset, length uint64) error {
	for at := offset; at < offset+length; at += hostPage - at%hostPage {
		runtime.KeepAlive(s.Memory[at])
	}
	s.Landed(offset, length)
	return nil
}

func (s *shared) Landed(offset, length uint64) {
	s.state.Lock()
	defer s.state.Unlock()
	if s.Address != 0 && len(s.landed) < maxLanded {
		s.landed = append(s.landed, ramblocks.Extent{Offset: offset, Length: length})
	}
	if len(s.landed) == 1 {
		s.state.Broadcast()
	}
}

// tend sees to the page tables of what has landed. Nothing waits for it, so it adds
// nothing to the downtime.
func (s *shared) tend(ctx context.Context) {
	var landed []ramblocks.Extent
	var addresses []uint64
	for s.state.Wait(ctx, func() bool { return len(s.landed) > 0 }) == nil && notify.Sleep(ctx, tendInterval) == nil {
		s.state.Update(func() { landed, s.landed = s.landed, landed[:0] })
		if s.postcopy {
			s.unmap(landed)
		}
		if s.qemu != nil {
			addresses = s.faultAddresses(addresses[:0], landed)
			_ = s.qemu.Touch(addresses) // without it, the guest takes these faults itself
		}
	}
}

// faultAddresses appends where faults make QEMU's page tables cover the ranges. Each lies
// in a range, since a fault on a hole would allocate it.
func (s *shared) faultAddresses(addresses []uint64, ranges []ramblocks.Extent) []uint64 {
	for _, r := range ranges {
		for at := s.Address + r.Offset; at < s.Address+r.Offset+r.Length; at += faultAround - at%faultAround {
			addresses = append(addresses, at)
		}
	}
	return addresses
}

// unmap drops this process's page tables around the ranges, which leaves their pages in the
// file. Postcopy has to wait for Close with the guest stopped, and this keeps that short.
func (s *shared) unmap(ranges []ramblocks.Extent) {
	start, end := ranges[0].Offset, uint64(0)
	for _, r := range ranges {
		start, end = min(start, r.Offset), max(end, r.Offset+r.Length)
	}
	start -= start % uint64(os.Getpagesize())
	_ = unix.Madvise(s.Memory[start:end], unix.MADV_DONTNEED) // huge pages may refuse, and have few entries
}

func (s *shared) Close() {
	s.stop()
	s.tending.Wait()
	s.Block.Close()
}
