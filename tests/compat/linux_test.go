package compat_test

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const (
	linuxSize     = 256*MiB + lab.OddSize
	virtioMemName = "0000:00:06.0/elastic"
)

// linux returns a guest that reads back what it writes to its disk, and pings
// QEMU's own router, which leads nowhere.
//
// Added memory goes to a node without a processor, so that the guest does not keep
// writing there. Without KVM, QEMU 10.0 and 11.1 lose such writes by themselves:
// they re-arm write tracking only for the block that was made first.
func linux(t *testing.T, release, machine, backend, balloon string) lab.Guest {
	size := fmt.Sprint(linuxSize, "B")
	disk := lab.TempDir(t, "/dev/shm") + "/disk"
	lab.Check(t, os.WriteFile(disk, make([]byte, MiB), 0o600))
	return lab.Guest{QEMU: release, Machine: machine, Linux: true, Size: linuxSize, Backend: "none", Args: strings.Fields(`
		-cpu qemu64 -m ` + size + `,slots=1,maxmem=1G
		-object ` + backend + `,id=ram,size=` + size + ` -numa node,memdev=ram,cpus=0 -numa node
		-blockdev file,node-name=disk,locking=off,filename=` + disk + ` -device virtio-blk-pci,drive=disk,addr=3
		-netdev user,id=net,restrict=on -device virtio-net-pci,netdev=net,romfile=,addr=4
		-object iothread,id=io -device virtio-balloon-pci,addr=5` + balloon + `
		-object memory-backend-file,id=elastic,share=on,size=128M,mem-path={dir}/elastic
		-device virtio-mem-pci,id=vmem,memdev=elastic,memaddr=0x100000000,node=1,addr=6`)}
}

func resizeVirtioMem(t *testing.T, vm *lab.VM, want uint64) {
	t.Helper()
	vm.Do("qom-set", lab.Args{"path": "vmem", "property": "requested-size", "value": want})
	lab.Eventually(t, "the guest to resize virtio-mem", func() bool {
		var size uint64
		lab.Check(t, vm.Try("qom-get", lab.Args{"path": "vmem", "property": "size"}, &size))
		return size == want
	})
}

// inflate has the guest's balloon hold some memory.
func inflate(t *testing.T, vm *lab.VM, total, held uint64) {
	t.Helper()
	vm.Do("balloon", lab.Args{"value": total - held})
	lab.Eventually(t, "the guest to resize its balloon", func() bool {
		var balloon struct{ Actual uint64 }
		lab.Check(t, vm.Try("query-balloon", nil, &balloon))
		return balloon.Actual == total-held
	})
}

// plugDIMM adds a DIMM to a running guest, and to the command line of its next QEMUs.
func plugDIMM(t *testing.T, vm *lab.VM) {
	vm.Do("object-add", lab.Args{"qom-type": "memory-backend-memfd", "id": "dimm", "share": true, "size": 128 * MiB})
	vm.Do("device_add", lab.Args{"driver": "pc-dimm", "memdev": "dimm", "addr": 0x110000000, "node": 1})
	vm.Guest.Args = slices.Concat(vm.Guest.Args, strings.Fields("-object memory-backend-memfd,id=dimm,share=on,size=128M -device pc-dimm,memdev=dimm,addr=0x110000000,node=1"))
	awaitFarFile(t, vm)
}

// awaitFarFile waits for the guest to have a file in the memory that was added.
func awaitFarFile(t *testing.T, vm *lab.VM) {
	lab.Eventually(t, "the guest to use the added memory", func() bool {
		serial, _ := os.ReadFile(vm.Path("serial"))
		return slices.Contains(serial, '+')
	})
}

func wantAllocatedAtMost(t *testing.T, path string, limit int64) {
	t.Helper()
	info, err := os.Stat(path)
	if lab.Check(t, err); info.Sys().(*syscall.Stat_t).Blocks*512 > limit {
		t.Errorf("%s has %d bytes allocated, want at most %d", path, info.Sys().(*syscall.Stat_t).Blocks*512, limit)
	}
}

// The first migration is an upgrade from QEMU 7.2 to 10.0.
func TestALinuxGuestKeepsItsDevicesAndItsChangingMemory(t *testing.T) {
	lab.Long(t)
	t.Parallel()
	const total = linuxSize + 128*MiB
	from := linux(t, "7.2", "pc-i440fx-7.2", lab.Shared, "").Boot(t)
	from.Do("block-dirty-bitmap-add", lab.Args{"node": "disk", "name": "backup"})
	clean := bitmapSum(t, from)
	plugDIMM(t, from)

	for _, hop := range []struct {
		channels           int
		plugged, ballooned uint64
	}{
		{1, 64 * MiB, 32 * MiB},
		{3, 16 * MiB, 8 * MiB},
		{3, 0, 0},
	} {
		resizeVirtioMem(t, from, hop.plugged)
		lab.Fill(t, from, 0x100000000, min(hop.plugged, 2*MiB)) // free pages, to the guest
		inflate(t, from, total, hop.ballooned)
		from.AwaitRunning()
		from.Enable("dirty-bitmaps")
		if hop.channels > 1 { // the proxy does not add it to dirty bitmaps
			useMultifd(from, hop.channels)
		}
		g := from.Guest
		g.QEMU = "10.0"
		to := g.Await(t)
		r := transfer(t, channels(hop.channels), from, to)
		direct(t, r, "ram", "dimm")
		lab.Placed(t, r, virtioMemName, rdmaproto.Relay, "belongs to a device")
		wantAllocatedAtMost(t, to.Path("elastic"), int64(hop.plugged))
		if got, want := bitmapSum(t, to), bitmapSum(t, from); got != want || got == clean {
			t.Errorf("the bitmap's sum is %s, want %s", got, want)
		}
		lab.Arrived(t, from, to)
		from = to
	}
}

func TestALinuxGuestInPrivateMemoryKeepsItsDevicesAndItsBalloon(t *testing.T) {
	t.Parallel()
	lab.Long(t)
	from := linux(t, "11.1", "q35", lab.Private, "").Boot(t)
	inflate(t, from, linuxSize, 32*MiB)
	for _, n := range []int{1, 3} {
		to := from.Guest.Await(t)
		directPrivately(t, migrate(t, channels(n), from, to), "ram")
		from = to
	}
}

// withGeneration adds a device that writes its id to RAM as the destination loads
// it. The id is one byte, sixteen times.
func withGeneration(g lab.Guest, id byte) lab.Guest {
	guid := strings.ReplaceAll("xxxx-xx-xx-xx-xxxxxx", "x", fmt.Sprintf("%02x", id))
	g.Args = slices.Concat(g.Args, []string{"-device", "vmgenid,guid=" + guid})
	return g
}

func wantGeneration(t *testing.T, vm *lab.VM, id byte) {
	t.Helper()
	const firmwareTables = 2 * MiB // at the end of RAM
	vm.Do("pmemsave", lab.Args{"val": linuxSize - firmwareTables, "size": firmwareTables, "filename": vm.Path("tables")})
	if tables, _ := os.ReadFile(vm.Path("tables")); !bytes.Contains(tables, bytes.Repeat([]byte{id}, 16)) {
		t.Error("the new generation id is not in RAM")
	}
}

// Pages that the guest calls free are not sent, or vanish at the source after they
// were. So the destination is compared with a witness: a QEMU that loads the same
// stream without a proxy, into memory that holds the same.
func TestFreePagesThatAreHintedAndReportedEndUpAsQEMULeavesThem(t *testing.T) {
	lab.Long(t)
	t.Parallel()
	g := linux(t, "11.1", "q35", lab.Shared+",prealloc=on", ",free-page-hint=on,iothread=io,free-page-reporting=on")
	// Debian's kernel clears the pages that it hints at, so they would be sent after all.
	g.Args = append(g.Args, "-append", "init_on_alloc=0 console=ttyS1 quiet panic=-1 mitigations=off no_timer_check memhp_default_state=online_movable")
	from := withGeneration(g, 0xc0).Boot(t)
	resizeVirtioMem(t, from, 16*MiB)
	awaitFarFile(t, from)
	lab.Eventually(t, "the guest to report free pages", func() bool { return from.Resident() < linuxSize-32*MiB })
	skipped := func(vm *lab.VM) int64 {
		const unplugged = 112 * MiB
		c := ramCounts(t, vm)
		return int64(c.Total - unplugged - c.Remaining - (c.Normal+c.Duplicate)*c.PageSize)
	}

	for _, multifd := range []int{0, 2} {
		generation := byte(0xc1 + multifd)
		to, witness := withGeneration(g, generation).Await(t), withGeneration(g, generation).Await(t)
		if multifd == 0 { // with multifd, the witness would keep this where the guest has zeros
			lab.Fill(t, to, MiB, linuxSize-MiB)
			lab.Fill(t, witness, MiB, linuxSize-MiB)
		}
		from.SetCapabilities(false, "return-path", "multifd")
		if multifd > 0 {
			useMultifd(from, multifd)
			useMultifd(witness, multifd)
		}
		receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
		sender, socket := sendFrom(t, address)
		from.Set(lab.Args{"max-bandwidth": 64 << 10}) // until the hints are in
		from.Do("migrate", lab.Args{"uri": newRelay(t, 1+multifd, nil, socket, strings.TrimPrefix(listen(witness), "unix:")).start()})
		lab.Eventually(t, "the guest to hint at free pages", func() bool { return ramCounts(t, from).Remaining > 0 && skipped(from) > 64*MiB })
		from.Set(lab.Args{"max-bandwidth": 0, "downtime-limit": 5000})
		r := lab.Completed(t, sender, receiver)
		if direct(t, r, "ram"); skipped(from) < 16*MiB {
			t.Errorf("QEMU has skipped only %d bytes", skipped(from))
		}
		lab.Placed(t, r, virtioMemName, rdmaproto.Relay, "belongs to a device")
		witness.AwaitMigration("completed")
		lab.SameRAM(t, witness, to)
		wantGeneration(t, to, generation)
		witness.Kill()
		from.Kill()
		to.Do("cont", nil)
		to.AwaitRunning()

		// Nothing keeps the balloon from freeing pages at the destination.
		inflate(t, to, linuxSize, 16*MiB)
		lab.Eventually(t, "the balloon to free memory", func() bool { return to.Resident() <= linuxSize-16*MiB })
		inflate(t, to, linuxSize, 0)
		from = to
	}
}
