package bench

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// openRAM returns a guest's RAM block. A memfd is read as a file, since reading
// a hole through QEMU's mapping would allocate it.
func openRAM(t testing.TB, vm *lab.VM) io.ReaderAt {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vm.PID()))
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.Contains(target, "memory-backend") {
			return openFile(t, link)
		}
	}
	return findMapping(t, vm)
}

func openFile(t testing.TB, path string) *os.File {
	file, err := os.Open(path)
	lab.Check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

// mapping is a guest's RAM block in its QEMU's address space.
type mapping struct {
	pid  int
	base int64
}

func findMapping(t testing.TB, vm *lab.VM) mapping {
	answer := strings.Fields(vm.Human("gpa2hva 0"))
	base, err := strconv.ParseInt(answer[len(answer)-1], 0, 64)
	lab.Check(t, err)
	return mapping{vm.PID(), base}
}

// ReadAt waits for a page that postcopy has yet to bring, as the guest would.
func (m mapping) ReadAt(into []byte, offset int64) (int, error) {
	local := unix.Iovec{Base: &into[0]}
	local.SetLen(len(into))
	remote := unix.RemoteIovec{Base: uintptr(m.base + offset), Len: len(into)}
	n, err := unix.ProcessVMReadv(m.pid, []unix.Iovec{local}, []unix.RemoteIovec{remote}, 0)
	if err == nil && n < len(into) {
		err = io.ErrUnexpectedEOF
	}
	return max(n, 0), err
}
