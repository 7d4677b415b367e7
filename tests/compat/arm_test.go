package compat_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The tiny guest's loop, for two more processors. Each sweep checks and raises a
// counter in every KiB of the 2 MiB that begin 16 MiB into RAM.
var armGuest = []struct{ a64, a32 uint32 }{
	{0xd2a12000, 0xe3a00201}, //        r0 = the serial port: 0x9000000 on virt,
	{0xd503201f, 0xe380081f}, //             0x101f1000 on versatilepb
	{0xd503201f, 0xe3800a01},
	{0x52800001, 0xe3a01000}, //        r1 = 0
	{0xd2a82002, 0xe3a02401}, // sweep: r2 = the first counter
	{0x52810003, 0xe3a03b02}, //        r3 = 2048
	{0xb9400044, 0xe5924000}, // next:  r4 = *r2
	{0x6b01009f, 0xe1540001}, //        if r4 != r1
	{0x540001a1, 0x1a00000b}, //           goto bad
	{0x11000484, 0xe2844001}, //        r4++
	{0xb9000044, 0xe5824000}, //        *r2 = r4
	{0x91100042, 0xe2822b01}, //        r2 += 1024
	{0x71000463, 0xe2533001}, //        if --r3 != 0
	{0x54ffff21, 0x1afffff7}, //           goto next
	{0x11000421, 0xe2811001}, //        r1++
	{0x528005c4, 0xe3a0402e}, //        r4 = '.'
	{0xb9000004, 0xe5804000}, //        *r0 = r4
	{0x52a00203, 0xe3a03601}, //        r3 = 1 << 20
	{0x71000463, 0xe2533001}, // wait:  if --r3 != 0
	{0x54ffffe1, 0x1afffffd}, //           goto wait
	{0x17fffff0, 0xeaffffee}, //        goto sweep
	{0x52800424, 0xe3a04021}, // bad:   r4 = '!'
	{0xb9000004, 0xe5804000}, //        *r0 = r4
	{0x14000000, 0xeafffffe}, //        stay here
}

// bootARM starts the guest on a board whose RAM begins at base.
func bootARM(t *testing.T, g lab.Guest, base uint64, is64Bit bool) *lab.VM {
	var code []byte
	for _, instruction := range armGuest {
		word := instruction.a32
		if is64Bit {
			word = instruction.a64
		}
		code = binary.LittleEndian.AppendUint32(code, word)
	}
	path := lab.TempDir(t, "") + "/code"
	lab.Check(t, os.WriteFile(path, code, 0o644))
	g.Arch, g.Args = "aarch64", append(g.Args, "-device", fmt.Sprintf("loader,file=%s,addr=%#x,cpu-num=0,force-raw=on", path, base+2*MiB))
	vm := g.Boot(t)
	lab.Fill(t, vm, base+4*MiB, MiB)
	return vm
}

func TestAnAArch64GuestIsPlacedDirectly(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"10.0"}, func(t *testing.T, release string) {
		from := bootARM(t, small(release, "virt", "-cpu", "cortex-a57"), 1<<30, true)
		for _, n := range []int{1, 3} {
			to := from.Guest.Await(t)
			direct(t, migrate(t, channels(n), from, to), "ram")
			from = to
		}
	})
}

func TestAnAArch64GuestInPrivateMemoryIsPlacedDirectly(t *testing.T) {
	t.Parallel()
	eachRelease(t, nil, func(t *testing.T, release string) {
		g := small(release, "virt", "-cpu", "cortex-a57")
		g.Backend = "none"
		from := bootARM(t, g, 1<<30, true)
		r := migrate(t, channels(1), from, from.Guest.Await(t))
		directPrivately(t, r, "mach-virt.ram")
	})
}

// QEMU leaves the page size out of the stream if it is the target's smallest.
func TestAGuestWith1KiBPagesIsRelayed(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"10.0"}, func(t *testing.T, release string) {
		g := small(release, "versatilepb", "-audiodev", "none,id=none", "-global", "pl041.audiodev=none")
		from := bootARM(t, g, 0, false)
		for _, n := range []int{1, 3} {
			to := from.Guest.Await(t)
			r := transfer(t, channels(n), from, to)
			if relayed(t, r); ramCounts(t, from).PageSize != 1024 {
				t.Errorf("pages have %d bytes", ramCounts(t, from).PageSize)
			}
			lab.Arrived(t, from, to)
			from = to
		}
	})
}
