package bench

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// guest is what is migrated. It is paused, unless it has a load or reads on arrival.
type guest struct {
	size, data int
	prealloc   bool
	private    bool
	load       testguest.Load
	qemu       string // its release, or "" for the usual one
	text       bool   // its data is, and not noise
	// work makes it a real guest with that load, which is paused unless it is busy.
	work string
	busy bool
	// copies makes it that many libvirt domains, which leave their host together.
	copies int
	// disk makes it a libvirt domain that has only a disk of that size.
	disk int
	// readsOnArrival makes it the guest of readerImage.
	readsOnArrival bool
	// held gives its destination -S, as Proxmox does. Its downtime ends when both QEMUs have completed.
	held bool
	// downtimeLimit is in milliseconds.
	downtimeLimit int
}

func (g guest) running() bool { return g.load.Hot > 0 || g.busy }

func (g guest) describe(prefix []string) lab.Guest {
	backend := "memory-backend-memfd,share=on"
	if g.private {
		backend = "memory-backend-ram"
	}
	return lab.Guest{QEMU: g.qemu, Size: g.size, Machine: "pc", Prefix: prefix, Work: g.work, Load: cmp.Or(g.load, testguest.Load{Hot: 1}),
		Backend: fmt.Sprint(backend, ",prealloc=", g.prealloc)}
}

// await starts a contender's destination.
func (g guest) await(t testing.TB, link link, c contender) *lab.VM {
	options := []string{"-incoming", "defer"}
	if c.switchesToPostcopy || g.work != "" || g.held {
		// Postcopy would run even a guest that was paused, and a real one cannot check its own memory.
		options = append(options, "-S")
	}
	if g.readsOnArrival {
		options = append(options, "-bios", g.readerFile(t), "-debugcon", "null")
	}
	return g.describe(link.destination).Start(t, options...)
}

// boot starts the source, with its data in pieces that are spread over its RAM.
func (g guest) boot(t testing.TB, link link) *lab.VM {
	const piece = 8 * mib
	if g.work != "" {
		return g.restore(t, link)
	}
	var vm *lab.VM
	if g.readsOnArrival {
		vm = g.describe(link.source).Start(t, "-bios", g.readerFile(t))
	} else {
		vm = g.describe(link.source).Boot(t)
	}
	fill := lab.Fill
	if g.text {
		fill = lab.FillWithText
	}
	own := uint64(testguest.Base + max(g.load.Hot, mib))
	for _, r := range lab.RAM(t, vm) {
		for at := max(r.Start, own); r.Name == "ram" && at < r.Start+r.Size; at += uint64(piece * (g.size / g.data)) {
			fill(t, vm, at, min(piece, r.Start+r.Size-at))
		}
	}
	return vm
}

// restore starts a real guest from the state in which it was first ready. To get there takes a minute.
func (g guest) restore(t testing.TB, link link) *lab.VM {
	state := filepath.Join(lab.Item(t, "real-guest"), g.work+".state")
	if _, err := os.Stat(state); err != nil {
		first := g.describe(nil).Boot(t)
		first.Set(lab.Args{"max-bandwidth": 0, "downtime-limit": 60_000})
		first.Do("migrate", lab.Args{"uri": "file:" + state + ".part"})
		first.AwaitMigration("completed")
		first.Kill()
		lab.Check(t, os.Rename(state+".part", state))
	}
	vm := g.describe(link.source).Start(t, "-incoming", "file:"+state)
	vm.AwaitRunning()
	return vm
}

// check compares the two QEMUs' RAM, and leaves its holes as they are.
// What a running guest rewrites, it checks itself.
func (g guest) check(t testing.TB, from, to *lab.VM) {
	start := 0
	if g.load.Hot > 0 {
		to.AwaitRunning()
		start = testguest.Base + g.load.Hot
	}
	memories := [2]io.ReaderAt{openRAM(t, from), openRAM(t, to)}
	buffers := [2][]byte{make([]byte, mib), make([]byte, mib)}
	for at := start; at < g.size; at += mib {
		for i, memory := range memories {
			_, err := memory.ReadAt(buffers[i][:min(mib, g.size-at)], int64(at))
			lab.Check(t, err)
		}
		if !bytes.Equal(buffers[0], buffers[1]) {
			t.Fatalf("RAM differs in the MiB at %#x", at)
		}
	}
}
