package bench

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// guest is what is migrated. Without a load, it is paused.
type guest struct {
	size, data int
	prealloc   bool
	load       testguest.Load
	// downtimeLimit is in milliseconds.
	downtimeLimit int
}

func (g guest) running() bool { return g.load.Hot > 0 }

func (g guest) describe(prefix []string) lab.Guest {
	return lab.Guest{Size: g.size, Machine: "pc", Prefix: prefix, Load: cmp.Or(g.load, testguest.Load{Hot: 1}),
		Backend: fmt.Sprint("memory-backend-memfd,share=on,prealloc=", g.prealloc)}
}

// boot starts the source, with its data in pieces that are spread over its RAM.
func (g guest) boot(t testing.TB, link link) *lab.VM {
	const piece = 8 * mib
	vm := g.describe(link.source).Boot(t)
	own := uint64(testguest.Base + max(g.load.Hot, mib))
	for _, r := range lab.RAM(t, vm) {
		for at := max(r.Start, own); r.Name == "ram" && at < r.Start+r.Size; at += uint64(piece * (g.size / g.data)) {
			lab.Fill(t, vm, at, min(piece, r.Start+r.Size-at))
		}
	}
	return vm
}

// check compares the two QEMUs' RAM files, which leaves their holes as they are.
// What a running guest rewrites, it checks itself.
func (g guest) check(t testing.TB, from, to *lab.VM) {
	start := 0
	if g.running() {
		to.AwaitRunning()
		start = testguest.Base + g.load.Hot
	}
	files, buffers := [2]*os.File{ramFile(t, from), ramFile(t, to)}, [2][]byte{make([]byte, mib), make([]byte, mib)}
	defer files[0].Close()
	defer files[1].Close()
	for at := start; at < g.size; at += mib {
		for i, file := range files {
			_, err := file.ReadAt(buffers[i], int64(at))
			lab.Check(t, err)
		}
		if !bytes.Equal(buffers[0], buffers[1]) {
			t.Fatalf("RAM differs in the MiB at %#x", at)
		}
	}
}

func ramFile(t testing.TB, vm *lab.VM) *os.File {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vm.PID()))
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.Contains(target, "memory-backend") {
			file, err := os.Open(link)
			lab.Check(t, err)
			return file
		}
	}
	t.Fatal("QEMU has no memfd backend")
	return nil
}
