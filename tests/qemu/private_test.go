package qemu_test

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// These are words from the reasons for a block's placement.
const (
	isPrivate     = "it is private memory"
	isPrivateFile = "private mapping of a file"
	isSmall       = "it is small"
)

// private returns the small guest in anonymous memory.
func private(g lab.Guest) lab.Guest {
	g.Backend = lab.Private
	return small(newest(g))
}

// inPasses migrates a Restless guest until its pages have come in several versions. It
// leaves both QEMUs paused, and has read none of their memory.
func inPasses(t *testing.T, p lab.Proxies, from, to *lab.VM) report.Report {
	t.Helper()
	from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": 16 * MiB})
	sender, receiver := p.Start(t, from, to)
	lab.Eventually(t, "a third pass", func() bool { return from.Migration().RAM.Pass >= 3 || sender.Exited() })
	from.Converge()
	return lab.Completed(t, sender, receiver)
}

// fillBlocks gives the end of each large block content of its own, so that no block can
// stand in for another.
func fillBlocks(t *testing.T, vm *lab.VM) {
	for _, r := range lab.RAM(t, vm) {
		if r.Size >= 8*MiB {
			lab.Fill(t, vm, r.Start+r.Size-2*MiB, 2*MiB)
		}
	}
}

// withNodes returns the guest with one NUMA node of 16 MiB for each backend. Their blocks
// are a, b and so on, and are created in the opposite order.
func withNodes(g lab.Guest, backends ...string) lab.Guest {
	const size = 16*MiB + lab.OddSize
	g.Backend, g.Size = "none", len(backends)*size
	for i, backend := range slices.Backward(backends) {
		g.Args = append(g.Args, "-object", fmt.Sprintf("%s,size=%d,id=%c", backend, size, 'a'+i))
	}
	for i := range backends {
		g.Args = append(g.Args, "-numa", fmt.Sprintf("node,memdev=%c", 'a'+i))
	}
	return g
}

// withDIMMs returns the guest with one DIMM of 16 MiB for each backend. Their blocks are
// a, b and so on.
func withDIMMs(g lab.Guest, backends ...string) lab.Guest {
	g.Args = []string{"-m", fmt.Sprintf("%dB,slots=%d,maxmem=1G", g.Size, len(backends))}
	for i, backend := range backends {
		g.Args = append(g.Args, "-object", fmt.Sprintf("%s,size=16M,id=%c", backend, 'a'+i), "-device", fmt.Sprintf("pc-dimm,memdev=%c", 'a'+i))
	}
	return g
}

func withBackend(g lab.Guest, backend string) lab.Guest {
	g.Backend = backend
	return g
}

func TestPrivateMemoryIsPlacedDirectly(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g = private(g)
		for _, c := range []struct {
			name            string
			guest           lab.Guest
			private, shared []string
			inCI            string // the release and the channels
		}{
			{"plain -m", withBackend(g, "none"), []string{"pc.ram"}, nil, "7.2/1"},
			{"memory-backend-ram", g, []string{"ram"}, nil, "10.0/3"},
			{"preallocated memory", withBackend(g, lab.Private+",prealloc=on"), []string{"ram"}, nil, ""},
			{"NUMA nodes of one size", withNodes(g, lab.Private, lab.Private, lab.Private), []string{"a", "b", "c"}, nil, "7.2/3"},
			{"shared and private nodes of one size", withNodes(g, lab.Private, lab.Shared, lab.Private, lab.Shared), []string{"a", "c"}, []string{"b", "d"}, "10.0/1"},
			{"DIMMs of one size", withDIMMs(g, lab.Private, lab.Private), []string{"ram", "a", "b"}, nil, ""},
		} {
			for _, n := range []int{1, 3} {
				run(t, fmt.Sprintf("%s on %d channels", c.name, n), func(t *testing.T) {
					longUnless(t, c.inCI == fmt.Sprint(g.QEMU, "/", n))
					from, to := c.guest.Boot(t), c.guest.Await(t)
					fillBlocks(t, from)
					r := inPasses(t, channels(n), from, to)
					for _, block := range c.private {
						lab.Placed(t, r, block, rdmaproto.Staged, isPrivate)
					}
					for _, block := range c.shared {
						lab.Placed(t, r, block, rdmaproto.Staged, "TCP")
					}
					lab.Placed(t, r, "pc.bios", rdmaproto.Relay, isSmall)
					lab.MostlyDirect(t, r)
					lab.Arrived(t, from, to)
				})
			}
		}
	})
}

// hugeMemfd is a backend of huge pages, which lacks only its share option.
const hugeMemfd = "memory-backend-memfd,hugetlb=on,hugetlbsize=2M"

// inHugePages returns the guest with a block of huge pages, and that block's name. QEMU 7.2
// would lose the guest's writes to such a block, so there it is a DIMM that only the test fills.
func inHugePages(t *testing.T, g lab.Guest, backend string) (lab.Guest, string) {
	const qemus = 2
	lab.AllowHugePages(t, qemus*g.Size/(2*MiB))
	if g.QEMU == "7.2" {
		return withDIMMs(g, backend), "a"
	}
	g.Backend, g.Size = backend, g.Size-lab.OddSize
	return g, "ram"
}

func TestPrivateHugePagesArePlacedDirectly(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, kind := range []string{"a memfd", "a file"} {
			for _, n := range []int{1, 3} {
				run(t, fmt.Sprintf("in %s on %d channels", kind, n), func(t *testing.T) {
					longUnless(t, g.QEMU == "10.0" && kind == "a file" && n == 3)
					backend := hugeMemfd + ",share=off"
					if kind == "a file" {
						backend = "memory-backend-file,share=off,mem-path=" + lab.Mount(t, "-t", "hugetlbfs", "-o", "pagesize=2M", "hugetlbfs")
					}
					g, block := inHugePages(t, private(g), backend)
					from, to := g.Boot(t), g.Await(t)
					fillBlocks(t, from)
					r := inPasses(t, channels(n), from, to)
					lab.Placed(t, r, block, rdmaproto.Staged, isPrivate)
					lab.MostlyDirect(t, r)
					if to.Memory("HugetlbPages") == 0 {
						t.Error("the destination has no huge pages")
					}
					lab.Arrived(t, from, to)
				})
			}
		}
	})
}

// The proxy takes the checksum from what it reads back out of QEMU.
func TestVerifyCoversPrivateMemory(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 3} {
			p := channels(n)
			p.Both = []string{"--verify"}
			run(t, fmt.Sprintf("intact pages pass on %d channels", n), func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" && n == 1)
				from, to := private(g).Boot(t), private(g).Await(t)
				r := inPasses(t, p, from, to)
				lab.Placed(t, r, "ram", rdmaproto.Staged, isPrivate)
				lab.Arrived(t, from, to)
			})
			run(t, fmt.Sprintf("a changed byte fails on %d channels", n), func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" && n == 3)
				mark := []byte("the wire changes this")
				s := &scene{t: t, from: private(g).Boot(t), to: private(g).Await(t)}
				lab.Write(t, s.from, 12*MiB, bytes.Repeat(mark, 100))
				var address string
				s.receiver, address = p.StartReceiver(t, "--qmp", s.to.QMP)
				s.wire = lab.NewWire(t, address)
				s.wire.Tamper(func(next []byte) {
					if i := bytes.Index(next, mark); i >= 0 {
						next[i]++
					}
				})
				// A loaded machine would have the pages compressed, and the wire would not find the mark.
				s.sender = p.StartSender(t, s.wire.Address, "--qmp", s.from.QMP, "--compress", "off")
				s.staysAtTheSource("guest memory differs from what was sent")
			})
		}
	})
}

// A read of a private page that is absent allocates nothing, so Rss counts only what was written.
func TestASparsePrivateGuestStaysSparse(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 3} {
			run(t, fmt.Sprintf("on %d channels", n), func(t *testing.T) {
				longUnless(t, (g.QEMU == "7.2") == (n == 1))
				g := private(g)
				g.Size, g.Load = 256*MiB+lab.OddSize, testguest.Load{Hot: MiB, Rate: 8 * MiB, Cold: 8 * MiB}
				from, to := g.Boot(t), g.Await(t)
				sender, receiver := channels(n).Start(t, from, to)
				lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Staged, isPrivate)
				if resident := lab.MappingOf(t, to, 0).Size("Rss"); resident < 8*MiB || resident > 16*MiB {
					t.Errorf("the destination has allocated %d MiB for 9 MiB of data", resident/MiB)
				}
				lab.Arrived(t, from, to)
			})
		}
	})
}

func TestPrivateMemoryGetsTransparentHugePages(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		longUnless(t, g.QEMU == "10.0")
		from, to := private(g).Boot(t), private(g).Await(t)
		lab.Need(t, lab.MappingOf(t, from, 0).Size("AnonHugePages") > 0, "transparent huge pages")
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Staged, isPrivate)
		ram := lab.MappingOf(t, to, 0)
		if huge, all := ram.Size("AnonHugePages"), ram.Size("Rss"); huge < all*3/4 || all < 8*MiB {
			t.Errorf("%d of %d KiB are in huge pages", huge>>10, all>>10)
		}
		lab.Arrived(t, from, to)
	})
}

// On a host with one node, this shows only that the policy stays and that it covers the pages.
func TestPrivateMemoryStaysOnItsHostNode(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		longUnless(t, g.QEMU == "10.0")
		nodes, err := os.ReadFile("/sys/devices/system/node/has_memory")
		lab.Need(t, err == nil, "a kernel with NUMA")
		last := regexp.MustCompile(`(\d+)\n`).FindStringSubmatch(string(nodes))[1]
		from, to := private(g).Boot(t), withBackend(private(g), lab.Private+",policy=bind,host-nodes="+last).Await(t)
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Staged, isPrivate)
		ram := lab.MappingOf(t, to, 0)
		fields, all := ram.NUMA(), fmt.Sprintf("N%s=%d", last, ram.Size("Rss")/4096)
		if !strings.HasPrefix(fields[0], "bind") || !strings.HasSuffix(fields[0], ":"+last) || !slices.Contains(fields, all) {
			t.Errorf("numa_maps has %q, want a binding to node %s and %s", fields, last, all)
		}
		lab.Arrived(t, from, to)
	})
}

func TestWithoutTheRightToWritePrivateMemoryIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for name, prefix := range map[string][]string{
			// QEMU then has a capability that the proxy lacks, which counts like another user.
			"receive lacks CAP_SYS_PTRACE": {"setpriv", "--bounding-set=-sys_ptrace"},
			// Yama and system call filters do that, and still let it read QEMU's maps.
			"the kernel refuses only the calls": {"strace", "--follow-forks", "--seccomp-bpf", "--output", os.DevNull,
				"--trace=process_vm_readv,process_vm_writev", "--inject=process_vm_readv,process_vm_writev:error=EPERM"},
			"the kernel refuses only the writes": {"strace", "--follow-forks", "--seccomp-bpf", "--output", os.DevNull,
				"--trace=process_vm_writev", "--inject=process_vm_writev:error=EPERM"},
		} {
			run(t, name, func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0")
				lab.NeedRoot(t)
				lab.NeedProgram(t, prefix[0])
				from, to := private(g).Boot(t), private(g).Await(t)
				receiver, address := lab.Proxies{Prefix: prefix}.StartReceiver(t, "--qmp", to.QMP)
				r := lab.Completed(t, lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP), receiver)
				lab.Placed(t, r, "ram", rdmaproto.Relay, "may not write")
				lab.Placed(t, r, "ram", rdmaproto.Relay, "CAP_SYS_PTRACE")
				nothingPlaced(t, r)
				lab.Arrived(t, from, to)
			})
		}
	})
}
