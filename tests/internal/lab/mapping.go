package lab

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"testing"
)

// Mapping is a range of a process's address space, as the kernel accounts for it.
type Mapping struct {
	t          testing.TB
	pid        int
	Start, End uint64
}

// MappingOf returns the mapping in which QEMU has a guest address. It can be looked at
// later, when QEMU's monitor may be busy.
func MappingOf(t testing.TB, vm Monitored, address uint64) Mapping {
	t.Helper()
	return MappingAt(t, vm.PID(), uint64(hostAddress(t, vm, address)))
}

// MappingAt returns the mapping that has an address of a process.
func MappingAt(t testing.TB, pid int, address uint64) Mapping {
	t.Helper()
	m := Mapping{t: t, pid: pid}
	for line := range strings.Lines(m.read("maps")) {
		_, _ = fmt.Sscanf(line, "%x-%x", &m.Start, &m.End)
		if m.Start <= address && address < m.End {
			return m
		}
	}
	t.Fatalf("process %d maps nothing at %#x", pid, address)
	return m
}

func (m Mapping) path(file string) string { return fmt.Sprintf("/proc/%d/%s", m.pid, file) }

func (m Mapping) read(file string) string {
	m.t.Helper()
	text, err := os.ReadFile(m.path(file))
	Check(m.t, err)
	return string(text)
}

// after returns what follows the mapping's address and a separator in a file of /proc.
func (m Mapping) after(file, separator string) string {
	m.t.Helper()
	_, rest, found := strings.Cut("\n"+m.read(file), fmt.Sprintf("\n%x%s", m.Start, separator))
	if !found {
		m.t.Fatalf("%s has no mapping at %#x", m.path(file), m.Start)
	}
	return rest
}

// Size returns a field of the mapping in smaps, such as Rss, in bytes.
func (m Mapping) Size(field string) (size uint64) {
	m.t.Helper()
	_, value, _ := strings.Cut(m.after("smaps", "-"), "\n"+field+":")
	_, err := fmt.Sscan(value, &size)
	Check(m.t, err)
	return size << 10
}

// NUMA returns the mapping's fields in numa_maps: its policy, and then counts such as N0=12.
func (m Mapping) NUMA() []string {
	m.t.Helper()
	line, _, _ := strings.Cut(m.after("numa_maps", " "), "\n")
	return strings.Fields(line)
}

// Absent returns how many bytes of the mapping have no entry in the page tables.
func (m Mapping) Absent() (size uint64) {
	m.t.Helper()
	const entrySize, presentOrSwapped = 8, 3 << 62
	entries := m.readAt("pagemap", m.Start/pageSize*entrySize, (m.End-m.Start)/pageSize*entrySize)
	for ; len(entries) > 0; entries = entries[entrySize:] {
		if binary.NativeEndian.Uint64(entries)&presentOrSwapped == 0 {
			size += pageSize
		}
	}
	return size
}

// Content returns all that the mapping holds.
func (m Mapping) Content() []byte {
	m.t.Helper()
	return m.readAt("mem", m.Start, m.End-m.Start)
}

func (m Mapping) readAt(file string, offset, length uint64) []byte {
	m.t.Helper()
	f, err := os.Open(m.path(file))
	Check(m.t, err)
	defer f.Close()
	data := make([]byte, length)
	_, err = f.ReadAt(data, int64(offset))
	Check(m.t, err)
	return data
}
