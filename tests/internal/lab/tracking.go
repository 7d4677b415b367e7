package lab

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
)

// Without KVM, QEMU loses dirty pages by itself. For a block whose size is a multiple
// of bitmapWord, it clears the dirty bits a word at a time, and does not re-arm TCG's
// write tracking. QEMU 7.2 does so in any such block, and later releases in any but the
// one that was created first. A test with such a guest fails now and then, whatever
// the proxies do, so the lab refuses to run it.
const bitmapWord = 256 << 10

// OddSize is added to the size of a block, so that QEMU tracks the writes to it.
const OddSize = 8 << 10

// blockLine is a line of "info ramblock": the name, the page size, the offset and the size.
var blockLine = regexp.MustCompile(`(?m)^\s*(\S+)\s+\d+ \S+\s+(0x[0-9a-f]+)\s+(0x[0-9a-f]+)`)

// refuseUntrackedWrites fails the test if the guest would write to a block whose
// dirty pages QEMU loses.
func (vm *VM) refuseUntrackedWrites() {
	vm.t.Helper()
	if vm.Guest.accel != "" {
		return
	}
	release := vm.Guest.release()
	blocks := blockLine.FindAllStringSubmatch(vm.Human("info ramblock"), -1)
	if len(blocks) == 0 {
		vm.t.Fatal("QEMU shows no RAM blocks")
	}
	for _, r := range RAM(vm.t, vm) {
		if r.ReadOnly || r.Start >= vm.Guest.writesBelow() {
			continue
		}
		for _, block := range blocks {
			name := block[1]
			if name != r.Name && !strings.HasSuffix(name, "/"+r.Name) {
				continue
			}
			offset, _ := strconv.ParseUint(block[2], 0, 64)
			size, _ := strconv.ParseUint(block[3], 0, 64)
			createdFirst := offset == 0
			if size%bitmapWord == 0 && (release == "7.2" || !createdFirst) {
				vm.t.Fatalf("QEMU %s under TCG would lose the guest's writes to block %q, whose size is a multiple of 256 KiB: "+
					"add lab.OddSize to it, or keep the guest paused", release, name)
			}
		}
	}
}

// writesBelow returns the address from which on the running guest writes nothing.
func (g Guest) writesBelow() uint64 {
	if g.Linux || g.Arch != "" {
		// DIMMs and virtio-mem lie above this, and cannot have an odd size. A test
		// keeps Linux from writing to them by giving them a node without a processor.
		return 4 << 30
	}
	load := cmp.Or(g.Load, Busy)
	return uint64(testguest.Base + load.Hot + load.Cold)
}
