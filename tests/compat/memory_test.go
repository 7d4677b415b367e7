package compat_test

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// soil fills a waiting QEMU's blocks, as if another guest had used them.
func soil(t *testing.T, to *lab.VM) {
	for _, r := range lab.RAM(t, to) {
		if r.Size >= 2*MiB {
			lab.Fill(t, to, r.Start, r.Size)
		}
	}
}

func TestBackendsAndDevicesThatOwnMemory(t *testing.T) {
	t.Parallel()
	const memory = "-m 24M,slots=2,maxmem=1G -object memory-backend-memfd,share=on,size=24M,id=more "
	for _, c := range []struct {
		name, release, machine, args string
		direct                       []string
		relayed                      string
	}{
		{name: "an NVDIMM with labels", release: "10.0", machine: "pc,nvdimm=on", args: memory + "-device nvdimm,memdev=more,label-size=2M", direct: []string{"ram", "more"}},
		// The firmware and the resizable ACPI tables are in memfds too.
		{name: "aux-ram-share", release: "11.1", machine: "q35,aux-ram-share=on", args: "-device VGA", direct: []string{"ram", "pc.bios"}, relayed: "/rom@etc/acpi/tables"},
		{name: "ivshmem", release: "10.0", args: "-object memory-backend-memfd,share=on,size=4M,id=more -device ivshmem-plain,memdev=more,master=on,addr=3", direct: []string{"ram"}, relayed: "0000:00:03.0/more"},
		// Its state comes before the block list.
		{name: "virtio-mem", release: "11.1", args: memory + "-device virtio-mem-pci,memdev=more,addr=3", direct: []string{"ram"}, relayed: "0000:00:03.0/more"},
	} {
		run(t, c.name, func(t *testing.T) {
			g := small(c.release, "pc", strings.Fields(c.args)...)
			if g.Size = 24 * MiB; c.machine != "" {
				g.Machine = c.machine
			}
			from, to := g.Boot(t), g.Await(t)
			soil(t, to)
			r := migrate(t, lab.Proxies{}, from, to)
			if direct(t, r, c.direct...); c.relayed != "" {
				lab.Placed(t, r, c.relayed, rdmaproto.Relay, "belongs to a device")
			}
		})
	}
}

// Each guest moves on one channel, and then with multifd.
func TestPrivateMemoryIsPlacedDirectly(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, backend, machine, block string
		path                          []string
		inCI                          bool
	}{
		{"plain -m through the releases", "none", "pc-q35-7.2", "pc.ram", []string{"7.2", "10.0", "11.1"}, true},
		{"memory-backend-ram back through the releases", lab.Private, "pc-i440fx-7.2", "ram", []string{"11.1", "10.0", "7.2"}, false},
		{"plain -m on microvm", "none", "microvm", "microvm.ram", []string{"10.0", "10.0", "10.0"}, false},
		{"without merging and dumping", lab.Private + ",merge=off,dump=off,reserve=off", "q35", "ram", []string{"11.1", "11.1", "11.1"}, false},
	} {
		run(t, c.name, func(t *testing.T) {
			longUnless(t, c.inCI)
			guest := func(release string) lab.Guest {
				g := small(release, c.machine, "-cpu", "qemu64")
				g.Backend = c.backend
				return g
			}
			from := guest(c.path[0]).Boot(t)
			for hop, n := range []int{1, 3} {
				to := guest(c.path[1+hop]).Await(t)
				directPrivately(t, migrate(t, channels(n), from, to), c.block)
				from = to
			}
		})
	}
}

// A waiting QEMU may have written to its own memory, as when it loads a kernel.
func TestOldContentOfPrivateMemoryIsClearedWhereTheGuestHasZeros(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"11.1"}, func(t *testing.T, release string) {
		g := small(release, "pc")
		g.Backend = lab.Private
		from := g.Boot(t)
		for _, n := range []int{1, 3} {
			to := g.Await(t)
			soil(t, to)
			directPrivately(t, migrate(t, channels(n), from, to), "ram")
			from = to
		}
	})
}

// QEMU 10.0 sends this device's state behind the block list.
func TestVirtioMemOnQEMU10sOwnMachineLeavesOtherRAMDirect(t *testing.T) {
	t.Parallel()
	g := small("10.0", "pc", strings.Fields("-m 24M,slots=2,maxmem=1G -object memory-backend-memfd,share=on,size=24M,id=more -device virtio-mem-pci,memdev=more")...)
	g.Size = 24 * MiB
	direct(t, migrate(t, lab.Proxies{}, g.Boot(t), g.Await(t)), "ram")
}

func TestAPrivateMemfdIsRelayed(t *testing.T) {
	t.Parallel()
	g := small("10.0", "pc")
	g.Backend = "memory-backend-memfd,share=off"
	lab.Placed(t, migrate(t, lab.Proxies{}, g.Boot(t), g.Await(t)), "ram", rdmaproto.Relay, "private mapping of a file")
}

// The one has no descriptor, and the other's file grants nobody any access.
func TestSomeBackendsArePlacedDirectlyOnlyByRoot(t *testing.T) {
	t.Parallel()
	for backend, release := range map[string]string{"memory-backend-ram,share=on": "7.2", "memory-backend-shm": "10.0"} {
		run(t, backend, func(t *testing.T) {
			g := small(release, "pc")
			g.Backend = backend
			if r := migrate(t, lab.Proxies{}, g.Boot(t), g.Await(t)); os.Geteuid() == 0 {
				direct(t, r, "ram")
			} else {
				lab.Placed(t, r, "ram", rdmaproto.Relay, "run the proxy as root")
			}
		})
	}
}

func TestHugePagesArePlacedDirectly(t *testing.T) {
	t.Parallel()
	const size = 24 * MiB
	lab.AllowHugePages(t, 3*size/(2*MiB))
	g := small("10.0", "pc")
	g.Size, g.Backend = size, "memory-backend-memfd,share=on,hugetlb=on,hugetlbsize=2M"
	from := g.Boot(t)
	// To hugetlbfs, all of a file is data. The proxy has to find out which is.
	for _, used := range []uint64{0, 2 * MiB, size - 2*MiB} {
		to := g.Await(t)
		lab.Fill(t, to, size-used, used)
		direct(t, transfer(t, lab.Proxies{}, from, to), "ram")
		if want := 6*MiB + used; to.Resident() > want {
			t.Errorf("%d MiB are allocated, want at most %d", to.Resident()/MiB, want/MiB)
		}
		lab.Arrived(t, from, to)
		from = to
	}
}

// With multifd, a newer QEMU takes a page for zeros until it has loaded data into
// it. The user of a single channel does not have to know that.
func TestOldContentDoesNotShowThroughARelayedBlock(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"10.0"}, func(t *testing.T, release string) {
		g := small(release, "pc")
		from := g.Boot(t)
		for range 2 { // the second source has multifd on, from the first migration
			to := onFile(g, usedFile(t, smallSize), "off").Await(t)
			lab.Placed(t, migrate(t, lab.Proxies{}, from, to), "ram", rdmaproto.Relay, "private mapping of a file")
			from = to
		}
	})
}

func TestOneBackingFileForBothIsRefusedUntouched(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"10.0"}, func(t *testing.T, release string) {
		for _, c := range []struct {
			name                   string
			byQMP, toQMP, postcopy bool
		}{
			{"with QMP on both sides", true, true, false},
			{"with QMP at the source", true, false, false},
			{"without QMP", false, false, false},
			{"with postcopy, which would discard it all", false, false, true},
		} {
			run(t, c.name, func(t *testing.T) {
				path := lab.TempDir(t, "/dev/shm") + "/ram"
				g := onFile(small(release, "pc"), path, "on")
				from := g.Boot(t)
				lab.Fill(t, from, 0, 4096) // where the probe would go
				from.Do("stop", nil)
				before, _ := os.ReadFile(path)

				// By another name, since paths prove nothing.
				lab.Check(t, os.Link(path, path+"2"))
				to := onFile(g, path+"2", "on").Await(t)
				if c.postcopy {
					lab.NeedRoot(t) // for userfaultfd
					from.Enable("postcopy-ram")
					to.Enable("postcopy-ram")
				}
				target := []string{"--qmp", to.QMP}
				if !c.toQMP {
					target = []string{"--to", listen(to)}
				}
				receiver, address := lab.Proxies{}.StartReceiver(t, target...)
				var sender *lab.Process
				if c.byQMP {
					sender = lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP)
				} else {
					var socket string
					sender, socket = sendFrom(t, address)
					from.Do("migrate", lab.Args{"uri": "unix:" + socket})
				}
				cause := fmt.Sprintf("the same file, %s2; give the destination its own mem-path", path)
				sender.Expect(1, cause)
				receiver.Expect(1, cause)
				if after, _ := os.ReadFile(path); len(after) != smallSize || !bytes.Equal(after, before) {
					t.Error("the source's RAM has changed")
				}
				lab.Eventually(t, "QEMU to give up", func() bool { return from.Try("cont", nil, nil) == nil })
				from.AwaitRunning()
			})
		}
	})
}

// The destination loads old versions of pages over the running source's.
func TestOneBackingFileForBothCorruptsTheGuestWithoutProxies(t *testing.T) {
	t.Parallel()
	g := onFile(small("10.0", "pc"), lab.TempDir(t, "/dev/shm")+"/ram", "on")
	from, to := g.Boot(t), g.Await(t)
	prolong(from)
	// A link that is slower than the guest, whatever the machine's load.
	link := newRelay(t, 1, nil, strings.TrimPrefix(listen(to), "unix:"))
	link.lag = func() { awaitSweeps(t, from) }
	from.Do("migrate", lab.Args{"uri": link.start()})
	lab.Eventually(t, "the guest to find its memory corrupted", func() bool {
		serial, _ := os.ReadFile(from.Path("serial"))
		return bytes.Contains(serial, []byte("!"))
	})
}

// A private mapping shows the file's pages until the guest writes to them.
func TestTheFileThatTheSourceMapsPrivatelyIsNotProbed(t *testing.T) {
	t.Parallel()
	path := lab.TempDir(t, "/dev/shm") + "/ram"
	template := make([]byte, smallSize)
	copy(template, "a page that the guest has not written to")
	lab.Check(t, os.WriteFile(path, template, 0o600))
	g := small("10.0", "pc")
	from, to := onFile(g, path, "off").Boot(t), onFile(g, path, "on").Await(t)
	lab.Placed(t, migrate(t, lab.Proxies{}, from, to), "ram", rdmaproto.Relay, "same file")
	if after, _ := os.ReadFile(path); !bytes.HasPrefix(after, template[:64]) {
		t.Errorf("the first page is now %q", after[:64])
	}
}

func TestIgnoredSharedMemoryIsLeftAlone(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"11.1"}, func(t *testing.T, release string) {
		path := lab.TempDir(t, "/dev/shm") + "/ram"
		g := onFile(small(release, "pc"), path, "on")
		from := g.Boot(t)
		lab.Fill(t, from, 0, 4096)
		firstPage := func() []byte {
			content, _ := os.ReadFile(path)
			return content[:4096]
		}
		before := firstPage()
		for _, n := range []int{1, 2} {
			to := g.Await(t)
			from.Enable("x-ignore-shared")
			r := migrate(t, channels(n), from, to)
			if lab.Placed(t, r, "ram", rdmaproto.Relay, "x-ignore-shared"); r.BytesWire > 2*MiB || !bytes.Equal(firstPage(), before) {
				t.Errorf("%d bytes have crossed, or the first page has changed", r.BytesWire)
			}
			from = to
		}
	})
}
