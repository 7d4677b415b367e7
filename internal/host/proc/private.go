package proc

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Area is memory that a process maps private and writable.
type Area struct {
	Start, End uint64
	// File is the path of its file, or "" for anonymous memory.
	File string

	device, inode uint64
}

// PrivateAreas returns the process's areas. The kernel splits a mapping wherever its advice
// differs, and joins anonymous ones where it does not. So an area may be more than one
// of QEMU's blocks, but since a guard page follows each, it ends where a block does.
func (p *Process) PrivateAreas() (areas []Area) {
	for _, m := range p.pid.mappings() {
		if *m.Perms != (procfs.ProcMapPermissions{Read: true, Write: true, Private: true}) {
			continue
		}
		a := Area{Start: uint64(m.StartAddr), End: uint64(m.EndAddr), device: m.Dev, inode: m.Inode}
		if m.Inode != 0 {
			a.File = m.Pathname
		}
		if last := len(areas) - 1; last >= 0 && areas[last].End == a.Start && areas[last].inode == a.inode {
			areas[last].End = a.End
		} else {
			areas = append(areas, a)
		}
	}
	return areas
}

// IsBlank says whether the pages of an area that the process has not touched are zero. That
// holds for anonymous memory, and for huge pages whose file has none of its own.
func (p *Process) IsBlank(a Area) bool {
	if a.File == "" {
		return true
	}
	for _, fd := range numbersIn[int](fmt.Sprintf("/proc/%d/fd", p.pid)) {
		link := fmt.Sprintf("/proc/%d/fd/%d", p.pid, fd)
		var file unix.Stat_t
		var system unix.Statfs_t
		if unix.Stat(link, &file) == nil && file.Dev == a.device && file.Ino == a.inode {
			return unix.Statfs(link, &system) == nil && uint32(system.Type) == unix.HUGETLBFS_MAGIC && file.Blocks == 0
		}
	}
	return false
}

// EachTouched calls visit for each run of pages in a range that is in memory or in swap.
func (p *Process) EachTouched(ctx context.Context, start, size uint64, visit func(offset, length uint64)) error {
	const entrySize, presentOrSwapped = 8, 3 << 62
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", p.pid))
	if err != nil {
		return err
	}
	defer pagemap.Close()
	pageSize, buffer := uint64(os.Getpagesize()), make([]byte, 256<<10)
	var offset, run uint64 // the run ends at offset
	for offset < size && ctx.Err() == nil {
		entries := buffer[:min(uint64(len(buffer)), (size-offset+pageSize-1)/pageSize*entrySize)]
		if _, err := pagemap.ReadAt(entries, int64((start+offset)/pageSize*entrySize)); err != nil {
			return err
		}
		for ; len(entries) > 0; entries, offset = entries[entrySize:], offset+pageSize {
			if binary.NativeEndian.Uint64(entries)&presentOrSwapped != 0 {
				run += pageSize
			} else if run > 0 {
				visit(offset-run, run)
				run = 0
			}
		}
	}
	if run > 0 {
		visit(offset-run, run)
	}
	return context.Cause(ctx)
}
