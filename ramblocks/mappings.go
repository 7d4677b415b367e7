package ramblocks

import (
	"fmt"
	"os"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Mapping is a range of a file that a process maps shared and writable.
type Mapping struct {
	// Device and Inode tell the file from any other on this host.
	Device, Inode uint64
	// Offset and Size are the range, in bytes.
	Offset, Size uint64
	// Path is as the kernel shows it, and may not lead to the file.
	Path string

	start, firstEnd uint64 // addresses of its first part
}

// Overlaps says whether two mappings on one host have bytes in common.
func (m Mapping) Overlaps(other Mapping) bool {
	return m.Device == other.Device && m.Inode == other.Inode &&
		m.Offset < other.Offset+other.Size && other.Offset < m.Offset+m.Size
}

// SharedMappings returns the mappings of a process that may be shared guest RAM.
// Kernel objects that merely look like files are left out.
func SharedMappings(pid int) (mappings []Mapping, err error) {
	var areas []*procfs.ProcMap
	process, err := procfs.NewProc(pid)
	if err == nil {
		areas, err = process.ProcMaps()
	}
	if err != nil {
		return nil, fmt.Errorf("read the mappings of process %d: %w", pid, err)
	}
	for _, a := range areas {
		if *a.Perms != (procfs.ProcMapPermissions{Read: true, Write: true, Shared: true}) || a.Inode == 0 ||
			!strings.HasPrefix(a.Pathname, "/") || strings.HasPrefix(a.Pathname, "/dev/vfio/") {
			continue
		}
		m := Mapping{
			Device: a.Dev, Inode: a.Inode, Offset: uint64(a.Offset), Size: uint64(a.EndAddr - a.StartAddr), Path: a.Pathname,
			start: uint64(a.StartAddr), firstEnd: uint64(a.EndAddr),
		}
		// The kernel splits a mapping wherever its policy or advice differs.
		if last := len(mappings) - 1; last >= 0 && m.continues(mappings[last]) {
			mappings[last].Size += m.Size
		} else {
			mappings = append(mappings, m)
		}
	}
	return mappings, nil
}

func (m Mapping) continues(before Mapping) bool {
	return m.Device == before.Device && m.Inode == before.Inode &&
		m.start == before.start+before.Size && m.Offset == before.Offset+before.Size
}

// open opens a mapping's file through a descriptor that the process has, or else
// through map_files, which takes more privilege.
func (m Mapping) open(pid int) (*os.File, error) {
	path := fmt.Sprintf("/proc/%d/map_files/%x-%x", pid, m.start, m.firstEnd)
	descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	for _, fd := range descriptors {
		var stat unix.Stat_t
		if link := fmt.Sprintf("/proc/%d/fd/%s", pid, fd.Name()); unix.Stat(link, &stat) == nil && stat.Dev == m.Device && stat.Ino == m.Inode {
			path = link
			break
		}
	}
	// The process can change what the link leads to, so hold it before judging it.
	held, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer held.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(held.Fd()), &stat); err != nil {
		return nil, err
	}
	sameFile := stat.Ino == m.Inode && (stat.Dev == m.Device || strings.Contains(path, "/map_files/"))
	if stat.Mode&unix.S_IFMT != unix.S_IFREG || !sameFile {
		return nil, fmt.Errorf("%s is not a regular file", m.Path)
	}
	return os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", held.Fd()), os.O_RDWR, 0)
}
