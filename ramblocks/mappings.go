package ramblocks

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Mapping is a range of a file that a process maps shared and writable.
type Mapping struct {
	Device, Inode uint64
	Offset, Size  uint64
	// Path is as the kernel shows it, and may not lead to the file.
	Path string

	start, firstEnd uint64 // addresses of its first part
	perms           string
}

// Overlaps says whether two mappings on one host have bytes in common.
func (m Mapping) Overlaps(other Mapping) bool {
	return m.Device == other.Device && m.Inode == other.Inode &&
		m.Offset < other.Offset+other.Size && other.Offset < m.Offset+m.Size
}

// Anonymous says whether the file has no name by which another process could
// open it, as with a memfd.
func (m Mapping) Anonymous() bool { return strings.HasSuffix(m.Path, " (deleted)") }

func (m Mapping) shared() bool { return m.perms == "rw-s" && m.Inode != 0 }

// SharedMappings returns the mappings of a process that may be shared guest RAM.
// Kernel objects that merely look like files are left out.
func SharedMappings(pid int) ([]Mapping, error) {
	all, err := readMappings(pid)
	return slices.DeleteFunc(all, func(m Mapping) bool {
		return !m.shared() || !strings.HasPrefix(m.Path, "/") || strings.HasPrefix(m.Path, "/dev/vfio/")
	}), err
}

// LikelySizes returns the sizes of the mappings that look like RAM blocks, shared
// or not. It is a guess, good only for explaining a failure.
func LikelySizes(pid int) (sizes []uint64) {
	const alignment = 2 << 20 // QEMU aligns RAM for huge pages, and puts a guard page behind it
	all, _ := readMappings(pid)
	for i, m := range all {
		guarded := i+1 < len(all) && all[i+1].perms == "---p" && all[i+1].start == m.start+m.Size
		const mallocArena = 64 << 20
		arena := guarded && m.Size+all[i+1].Size == mallocArena
		if m.shared() || m.perms == "rw-p" && m.start%alignment == 0 && guarded && !arena {
			sizes = append(sizes, m.Size)
		}
	}
	return sizes
}

func readMappings(pid int) ([]Mapping, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	var all []Mapping
	for line := range strings.Lines(string(text)) {
		var m Mapping
		var major, minor uint32
		if _, err := fmt.Sscanf(line, "%x-%x %s %x %x:%x %d", &m.start, &m.firstEnd, &m.perms, &m.Offset, &major, &minor, &m.Inode); err != nil {
			return nil, fmt.Errorf("read the mappings of process %d: %w", pid, err)
		}
		m.Device, m.Size = unix.Mkdev(major, minor), m.firstEnd-m.start
		if fields := strings.SplitN(line, " ", 6); len(fields) == 6 {
			m.Path = strings.TrimSpace(fields[5])
		}
		// The kernel splits a mapping wherever its policy or advice differs.
		if last := len(all) - 1; last >= 0 && m.continues(all[last]) {
			all[last].Size += m.Size
		} else {
			all = append(all, m)
		}
	}
	return all, nil
}

func (m Mapping) continues(before Mapping) bool {
	return m.shared() && before.shared() && m.Device == before.Device && m.Inode == before.Inode &&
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
