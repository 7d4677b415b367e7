package proc

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

func (p PID) mappings() []*procfs.ProcMap {
	all, _ := p.proc().ProcMaps()
	return all
}

// LikelyBlockSizes returns the sizes of the mappings that look like QEMU's private
// RAM blocks. It is a guess, good only for explaining a failure.
func (p PID) LikelyBlockSizes() (sizes []uint64) {
	// QEMU aligns RAM for huge pages, and puts a guard page behind it.
	const alignment, mallocArena = 2 << 20, 64 << 20
	all := p.mappings()
	for i := 1; i < len(all); i++ {
		m, next := all[i-1], all[i]
		guarded := !next.Perms.Read && next.StartAddr == m.EndAddr
		if m.Perms.Write && m.Perms.Private && m.StartAddr%alignment == 0 && guarded && next.EndAddr-m.StartAddr != mallocArena {
			sizes = append(sizes, uint64(m.EndAddr-m.StartAddr))
		}
	}
	return sizes
}

// RunsOnPrivateFile says whether a named file that is no program is mapped private
// and writable, as with share=off. Whatever is written to such a file shows in the
// pages that the process has not written to itself.
func (p PID) RunsOnPrivateFile() bool {
	all := p.mappings()
	return slices.ContainsFunc(all, func(m *procfs.ProcMap) bool {
		return m.Perms.Write && m.Perms.Private && m.Inode != 0 && !strings.HasSuffix(m.Pathname, " (deleted)") &&
			!slices.ContainsFunc(all, func(code *procfs.ProcMap) bool { return code.Perms.Execute && code.Inode == m.Inode })
	})
}

// Mentions says whether the constants of QEMU's program include a text, such as the name
// of a capability. known is false if the program cannot be read.
func (p PID) Mentions(text string) (found, known bool) {
	for _, m := range p.mappings() {
		if !m.Perms.Execute || !isQEMUName(filepath.Base(m.Pathname)) {
			continue
		}
		// Through the process, the file is found even if an upgrade has replaced it.
		program := fmt.Sprintf("/proc/%d/exe", p)
		if target, _ := os.Readlink(program); target != m.Pathname { // started through the dynamic loader
			program = fmt.Sprintf("/proc/%d/root%s", p, m.Pathname)
		}
		content, err := os.ReadFile(program)
		return bytes.Contains(content, []byte(text)), err == nil
	}
	return false, false
}

// FreeHugeMemory returns the bytes of this host's huge pages that are neither used nor reserved.
func FreeHugeMemory() (free uint64) {
	pools, _ := filepath.Glob("/sys/kernel/mm/hugepages/hugepages-*kB")
	for _, pool := range pools {
		count := func(name string) (n uint64) {
			text, _ := os.ReadFile(filepath.Join(pool, name))
			_, _ = fmt.Sscan(string(text), &n)
			return n
		}
		var kibibytes uint64
		_, _ = fmt.Sscanf(filepath.Base(pool), "hugepages-%dkB", &kibibytes)
		pages := count("free_hugepages")
		free += (pages - min(pages, count("resv_hugepages"))) * kibibytes << 10
	}
	return free
}
