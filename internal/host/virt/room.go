package virt

import (
	"context"

	"github.com/prometheus/procfs"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// Room is the memory that a host has for more guests.
type Room struct {
	// Available is what a guest could get now without swapping, and Huge the same in huge pages.
	Available, Huge uint64
	// Unpromised is what would still be available if each guest used all of its memory.
	Unpromised uint64
}

// Room measures this host.
func (h Host) Room(ctx context.Context) (Room, error) {
	guests, err := h.Memories(ctx)
	if err != nil {
		return Room{}, err
	}
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return Room{}, err
	}
	info, err := fs.Meminfo()
	room := roomFor(guests, orZero(info.MemTotalBytes)-min(orZero(info.MemTotalBytes), orZero(info.HugetlbBytes)), orZero(info.MemAvailableBytes))
	room.Huge = proc.FreeHugeMemory()
	return room, err
}

// roomFor takes the host's memory outside of huge pages. How much of a shared guest is
// resident is not known, so only the host's total bounds those.
func roomFor(guests []Memory, total, available uint64) Room {
	var promised, untouched uint64
	for _, m := range guests {
		if !m.HugePages {
			promised += m.Size
			untouched += m.Size - m.Resident
		}
	}
	return Room{Available: available, Unpromised: min(available-min(available, untouched), total-min(total, promised))}
}
