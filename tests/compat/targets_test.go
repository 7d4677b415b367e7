package compat_test

import (
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// target is one more processor for the tiny guest's loop, which arm_test.go describes.
type target struct {
	arch, machine string
	size          int
	base          uint64 // of RAM
	order         binary.AppendByteOrder
	// image has the program's words by their place in a file, which boot has QEMU load.
	image map[int][]uint32
	boot  func(file string) []string
	// privateBlock is what the board calls its RAM.
	privateBlock string
}

var riscv64 = target{
	arch: "riscv64", machine: "virt", size: smallSize, base: 2 << 30, order: binary.LittleEndian, privateBlock: "riscv_virt_board.ram",
	boot: func(file string) []string {
		return []string{"-bios", "none", "-device", fmt.Sprintf("loader,file=%s,addr=0x80200000,cpu-num=0,force-raw=on", file)}
	},
	image: map[int][]uint32{0: {
		0x100002b7,             //        t0 = the serial port
		0x00000313,             //        t1 = 0
		0x08100393, 0x01839393, // sweep: t2 = the first counter
		0x00100e13, 0x00be1e13, //        t3 = 2048
		0x0003ae83,             // next:  t4 = *t2
		0x026e9a63,             //        if t4 != t1 goto bad
		0x001e8e93, 0x01d3a023, //        *t2 = t4 + 1
		0x40038393,             //        t2 += 1024
		0xfffe0e13, 0xfe0e14e3, //        if --t3 != 0 goto next
		0x00130313,             //        t1++
		0x02e00e93, 0x01d28023, //        *t0 = '.'
		0x00100e37,             //        t3 = 1 << 20
		0xfffe0e13, 0xfe0e1ee3, // wait:  if --t3 != 0 goto wait
		0xfbdff06f,             //        goto sweep
		0x02100e93, 0x01d28023, // bad:   *t0 = '!'
		0x0000006f, //                    stay here
	}},
}

// Each sweep also adds to the hashed page table, so that its section has entries in every pass.
var ppc64 = target{
	arch: "ppc64", machine: "pseries", size: 256 * MiB, order: binary.BigEndian, privateBlock: "ppc_spapr.ram",
	boot: func(file string) []string { return []string{"-bios", file} },
	image: map[int][]uint32{0x100: {
		0x3a800000,             //        r20 = 0
		0x3ea00100,             // sweep: r21 = the first counter
		0x38600800, 0x7c6903a6, //        ctr = 2048
		0x80750000,             // next:  r3 = *r21
		0x7c03a000, 0x40820058, //        if r3 != r20 goto bad
		0x38630001, 0x90750000, //        *r21 = r3 + 1
		0x3ab50400,                         //        r21 += 1024
		0x4200ffe8,                         //        if --ctr != 0 goto next
		0x3a940001,                         //        r20++
		0x38600008, 0x38800000, 0x56851cf8, //        H_ENTER(0, r20 % 1024 * 8,
		0x38c00001, 0x38e00010, 0x44000022, //                valid, coherent)
		0x38c0002e, 0x78c6c1c6, 0x38600058, //        H_PUT_TERM_CHAR(0, 1, '.')
		0x38800000, 0x38a00001, 0x44000022,
		0x3c600010, 0x7c6903a6, //        ctr = 1 << 20
		0x42000000,             // wait:  if --ctr != 0 goto wait
		0x4bffff98,             //        goto sweep
		0x38c00021, 0x78c6c1c6, // bad:   H_PUT_TERM_CHAR(0, 1, '!')
		0x38600058, 0x38800000, 0x38a00001, 0x44000022,
		0x48000000, //                    stay here
	}},
}

var s390x = target{
	arch: "s390x", machine: "s390-ccw-virtio", size: 64 * MiB, order: binary.BigEndian, privateBlock: "s390.ram",
	boot: func(file string) []string { return []string{"-kernel", file} },
	image: map[int][]uint32{
		0: {0x00080000, 0x80011000}, // where the program begins
		0x11000: {
			0xa56e0076, 0xa5630005, //        r6 = the service call that writes to the console
			0xa57e0001, 0xa5732000, //        r7 = its request
			0xa7190000,             //        r1 = 0
			0xa52e0100,             // sweep: r2 = the first counter
			0xa7390800,             //        r3 = 2048
			0x59102000, 0xa7740014, // next:  if *r2 != r1 goto bad
			0x41401001, 0x50402000, //        *r2 = r1 + 1
			0xa72b0400,             //        r2 += 1024
			0xa737fff6,             //        if --r3 != 0 goto next
			0x41101001,             //        r1++
			0xb2200067,             //        make the call
			0xa53e0010, 0xa7370000, //        count to 1 << 20
			0xa7f4ffe8,             //        goto sweep
			0x9221700e, 0xb2200067, // bad:   make the call with '!'
			0xa7f40000, //                    stay here
		},
		0x12000: {0x000f0000, 0, 0x00071a00, 0x00002e00}, // a request with one '.'
	},
}

func (p target) guest(t *testing.T, release string) lab.Guest {
	var image []byte
	for _, at := range slices.Sorted(maps.Keys(p.image)) {
		image = append(image, make([]byte, at-len(image))...)
		for _, word := range p.image[at] {
			image = p.order.AppendUint32(image, word)
		}
	}
	file := lab.TempDir(t, "") + "/image"
	lab.Check(t, os.WriteFile(file, image, 0o644))
	g := small(release, p.machine, p.boot(file)...)
	g.Arch, g.Size = p.arch, p.size
	return g
}

func TestGuestsOfOtherArchitecturesArePlacedDirectly(t *testing.T) {
	t.Parallel()
	for _, p := range []target{riscv64, ppc64, s390x} {
		run(t, p.arch, func(t *testing.T) {
			eachRelease(t, nil, func(t *testing.T, release string) {
				shared, private := p.guest(t, release), p.guest(t, release)
				private.Backend = "none"
				if release == "7.2" && p.size%MiB == 0 { // it would lose the writes of a guest that ran
					from, to := shared.Start(t, "-S"), shared.Await(t)
					lab.Fill(t, from, p.base+4*MiB, MiB)
					direct(t, transfer(t, channels(1), from, to), "ram")
					lab.SameRAM(t, from, to)
					return
				}
				from := shared.Boot(t)
				lab.Fill(t, from, p.base+4*MiB, MiB)
				for _, n := range []int{1, 3} {
					to := shared.Await(t)
					direct(t, migrate(t, channels(n), from, to), "ram")
					from = to
				}
				directPrivately(t, migrate(t, channels(1), private.Boot(t), private.Await(t)), p.privateBlock)
			})
		})
	}
}
