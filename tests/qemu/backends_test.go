package qemu_test

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func onFile(path string) string { return "memory-backend-file,share=on,mem-path=" + path }

func TestSharedBackendsArePlacedDirectly(t *testing.T) {
	t.Parallel()
	const node = "memory-backend-memfd,share=on,size=32M,id="
	for _, c := range []struct {
		name   string
		guest  lab.Guest
		blocks []string
	}{
		{"a file", lab.Guest{Backend: onFile("{dir}/ram")}, []string{"ram"}},
		{"a folder", lab.Guest{Backend: onFile("{dir}")}, []string{"ram"}},
		{"a file on disk", lab.Guest{Backend: onFile("/var/tmp")}, []string{"ram"}},
		{"a file at an offset", lab.Guest{Backend: onFile("{dir}/ram,offset=6M")}, []string{"ram"}},
		{"preallocated memory", lab.Guest{Backend: "memory-backend-memfd,share=on,prealloc=on"}, []string{"ram"}},
		// The guest writes to node b, which is created first so that QEMU tracks it. The
		// blocks' names, their addresses and their creation each give another order.
		{"NUMA nodes and DIMMs of one size", lab.Guest{Backend: "none", Args: []string{
			"-m", "64M,slots=2,maxmem=1G", "-object", node + "b", "-object", node + "d", "-object", node + "c", "-object", node + "a",
			"-numa", "node,memdev=b", "-numa", "node,memdev=a", "-device", "pc-dimm,memdev=c", "-device", "pc-dimm,memdev=d",
		}}, []string{"a", "b", "c", "d"}},
		{"a shared node beside a private one", lab.Guest{Backend: "none", Args: []string{
			"-m", "64M", "-object", "memory-backend-ram,size=32M,id=a", "-object", node + "b", "-numa", "node,memdev=a", "-numa", "node,memdev=b",
		}}, []string{"a", "b"}},
	} {
		run(t, c.name, func(t *testing.T) {
			from := c.guest.Boot(t)
			for _, r := range lab.RAM(t, from) {
				if r.Size >= 30*MiB {
					lab.Fill(t, from, r.Start+r.Size-8*MiB, 8*MiB)
				}
			}
			_, r := lab.Proxies{}.Migrate(t, from)
			for _, block := range c.blocks {
				lab.Placed(t, r, block, rdmaproto.Staged, "")
			}
		})
	}
}

func TestHugePagesArePlacedDirectly(t *testing.T) {
	t.Parallel()
	const size = 24 * MiB
	lab.AllowHugePages(t, 2*size/(2*MiB))
	for name, backend := range map[string]string{
		"memfd":     "memory-backend-memfd,share=on,hugetlb=on,hugetlbsize=2M",
		"hugetlbfs": onFile(lab.Mount(t, "-t", "hugetlbfs", "-o", "pagesize=2M", "hugetlbfs")),
	} {
		t.Run(name, func(t *testing.T) {
			to, r := lab.Proxies{}.Migrate(t, lab.Guest{Backend: backend, Size: size}.Boot(t))
			lab.Placed(t, r, "ram", rdmaproto.Staged, "")
			if lab.MostlyDirect(t, r); to.Memory("HugetlbPages") == 0 {
				t.Error("the destination has no huge pages")
			}
		})
	}
}

func TestOldContentOfABackingFileNeverShowsThrough(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 2} {
			g = newest(g)
			g.Backend = onFile(lab.TempDir(t, "/dev/shm") + "/ram")
			from := g.Boot(t)
			used := lab.TempDir(t, "/dev/shm") + "/ram"
			lab.Check(t, os.WriteFile(used, bytes.Repeat([]byte{0xa5}, 64*MiB+lab.OddSize), 0o600))
			from.Guest.Backend = onFile(used)
			_, r := channels(n).Migrate(t, from)
			lab.MostlyDirect(t, r)
		}
	})
}

// Some pages never come, as with free-page hinting, and the seal has no time to look for them.
func TestAUsedFileIsClearedBeforeItsFirstPage(t *testing.T) {
	t.Parallel()
	g := heavy(lab.Guest{})
	used := lab.TempDir(t, "/dev/shm") + "/ram"
	old := bytes.Repeat([]byte{0xa5}, g.Size)
	lab.Check(t, os.WriteFile(used, old, 0o600))
	from, to := withBackend(g, lab.Shared).Boot(t), withBackend(g, onFile(used)).Await(t)
	s := newScene(t, lab.Proxies{}, from, to, firstPass)
	s.at(firstPass, func() {
		content, err := os.ReadFile(used)
		lab.Check(t, err)
		if at := bytes.Index(content, old[:64]); at >= 0 {
			t.Errorf("old content is left at %#x", at)
		}
	})
	from.Converge()
	lab.MostlyDirect(t, lab.Completed(t, s.sender, s.receiver))
	lab.Arrived(t, from, to)
}

func TestASparseGuestStaysSparse(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g = newest(g)
		g.Size, g.Load = 256*MiB+lab.OddSize, testguest.Load{Hot: MiB, Rate: 8 * MiB, Cold: 8 * MiB}
		from, to := g.Boot(t), g.Await(t)
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		lab.Completed(t, sender, receiver)
		if resident := to.Resident(); resident < 8*MiB || resident > 16*MiB {
			t.Errorf("the destination has allocated %d MiB for 9 MiB of data", resident/MiB)
		}
		lab.Arrived(t, from, to)
	})
}

// Otherwise the guest would take a fault for its first touch of each page. The scattered pages
// have holes on both sides, which a careless read would fill.
func TestQEMUsPageTablesHoldWhatWasPlacedInSharedMemory(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 3} {
			run(t, fmt.Sprintf("on %d channels", n), func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" && n == 1)
				const page, scattered, stride = 4096, 256, 37 * 4096
				g := newest(g)
				g.Load = lab.Restless
				from, to := g.Boot(t), g.Await(t)
				for i := range uint64(scattered) {
					lab.Write(t, from, 16*MiB+i*stride, []byte("data"))
				}
				data := from.Resident()
				lab.MostlyDirect(t, inPasses(t, channels(n), from, to))

				// A hot page that was zeros in the early passes is first placed when the guest has stopped.
				early := data - uint64(g.Load.Hot/4) - 16*page
				if mapped := lab.MappingOf(t, to, 0).Size("Rss"); mapped < early {
					t.Errorf("QEMU's page tables hold %d KiB of %d", mapped>>10, data>>10)
				}
				if allocated := to.Resident(); allocated > data+16*page {
					t.Errorf("the destination has allocated %d KiB for %d", allocated>>10, data>>10)
				}
				lab.Arrived(t, from, to)
			})
		}
	})
}

func TestPreallocatedMemoryStaysAllocated(t *testing.T) {
	t.Parallel()
	g := lab.Guest{Backend: "memory-backend-memfd,share=on,prealloc=on"}
	from, to := g.Boot(t), g.Await(t)
	sender, receiver := lab.Proxies{}.Start(t, from, to)
	lab.Completed(t, sender, receiver)
	if to.Resident() < 64*MiB {
		t.Errorf("only %d MiB are still allocated", to.Resident()/MiB)
	}
}

func TestOneBackingFileForBothIsRefused(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		path := lab.TempDir(t, "/dev/shm") + "/ram"
		g.Backend = onFile(path)
		from, to := g.Boot(t), g.Await(t)
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		message := fmt.Sprintf("the same file, %s; give the destination its own mem-path", path)
		sender.Expect(1, message)
		receiver.Expect(1, message)
		from.AwaitRunning()

		// With x-ignore-shared it is no mistake.
		from.Enable("x-ignore-shared")
		sender, receiver = lab.Proxies{}.Start(t, from, to)
		lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Relay, "x-ignore-shared")
		lab.Arrived(t, from, to)
	})
}
