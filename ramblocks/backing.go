package ramblocks

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const zfsMagic = 0x2fc12fc1

// The file systems that no other host can be using. On any other, the file could
// be the source guest's own memory, with no way to tell.
var localFileSystems = map[uint32]string{
	unix.TMPFS_MAGIC:           "tmpfs",
	unix.HUGETLBFS_MAGIC:       "hugetlbfs",
	unix.RAMFS_MAGIC:           "ramfs",
	unix.EXT4_SUPER_MAGIC:      "ext4",
	unix.XFS_SUPER_MAGIC:       "xfs",
	unix.BTRFS_SUPER_MAGIC:     "btrfs",
	unix.F2FS_SUPER_MAGIC:      "f2fs",
	unix.OVERLAYFS_SUPER_MAGIC: "overlay",
	zfsMagic:                   "zfs",
}

// backing is a mapping whose file is open.
type backing struct {
	Mapping
	file       *os.File
	fileSystem string
	unit       uint64 // the file system's block size
	untouched  bool   // the file had no page at all when it was opened
	taken      bool   // a Block owns the file
}

// backings opens each mapping's file at most once.
type backings struct {
	pid  int
	open map[Mapping]*backing
}

func (bs *backings) get(m Mapping) (*backing, error) {
	if b, ok := bs.open[m]; ok {
		return b, nil
	}
	file, err := m.open(bs.pid)
	if err != nil {
		return nil, fmt.Errorf("its file cannot be opened (run the proxy as root): %w", err)
	}
	var fs unix.Statfs_t
	err = unix.Fstatfs(int(file.Fd()), &fs)
	name, local := localFileSystems[uint32(fs.Type)]
	if err != nil || !local {
		_ = file.Close()
		return nil, fmt.Errorf("%s is on a file system that the source might share", m.Path)
	}
	if bs.open == nil {
		bs.open = map[Mapping]*backing{}
	}
	var stat unix.Stat_t
	untouched := unix.Fstat(int(file.Fd()), &stat) == nil && stat.Blocks == 0
	bs.open[m] = &backing{Mapping: m, file: file, fileSystem: name, unit: uint64(fs.Bsize), untouched: untouched}
	return bs.open[m], nil
}

func (bs *backings) close() {
	for _, b := range bs.open {
		if !b.taken {
			_ = b.file.Close()
		}
	}
}

// punchProbe makes the page that the probe has filled a hole again, and says whether
// it has. In a file that had pages, that one might be preallocated or pinned.
func (b *backing) punchProbe(pageSize int) bool {
	return b.untouched && b.fileSystem == "tmpfs" &&
		unix.Fallocate(int(b.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(b.Offset), int64(pageSize)) == nil
}

// takesWrites says whether a write to the file does the same as a copy into its mapping. It would
// hide that a file has shrunk, so that must be sealed. It would also get no transparent huge pages.
func (b *backing) takesWrites() bool {
	seals, err := unix.FcntlInt(b.file.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || b.fileSystem != "tmpfs" {
		return false
	}
	hugePages, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
	return bytes.Contains(hugePages, []byte("[never]"))
}

// extents returns where the first size bytes of the mapping have data.
func (b *backing) extents(size uint64) (extents []Extent, err error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(b.file.Fd()), &stat); err != nil {
		return nil, err
	}
	switch allocated, huge := uint64(stat.Blocks)*512, b.fileSystem == "hugetlbfs"; {
	case allocated >= uint64(stat.Size) && (huge || b.fileSystem == "tmpfs"): // seeking would visit every page
		return []Extent{{0, size}}, nil
	case huge && allocated <= b.unit: // the page that the probe went to
		return []Extent{{0, min(size, b.unit)}}, nil
	case huge:
		return b.hugeExtents(size)
	}
	fd, end := int(b.file.Fd()), int64(b.Offset+size)
	for at := int64(b.Offset); at < end; {
		data, err := unix.Seek(fd, at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && data >= end {
			break
		} else if err != nil {
			return nil, err
		}
		if at, err = unix.Seek(fd, data, unix.SEEK_HOLE); err != nil {
			return nil, err
		}
		extents = append(extents, Extent{uint64(data) - b.Offset, uint64(min(at, end) - data)})
	}
	return extents, nil
}

// hugeExtents stands in for SEEK_DATA, to which hugetlbfs is all data.
func (b *backing) hugeExtents(size uint64) (extents []Extent, err error) {
	const step = 1 << 20
	piece, zeros := make([]byte, step), make([]byte, step)
	for at := uint64(0); at < size; at += step {
		n := min(step, size-at)
		if _, err := b.file.ReadAt(piece[:n], int64(b.Offset+at)); err != nil {
			return nil, err
		}
		if !bytes.Equal(piece[:n], zeros[:n]) {
			extents = append(extents, Extent{at, n})
		}
	}
	return extents, nil
}
