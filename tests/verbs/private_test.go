package verbs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const private = "memory-backend-ram"

func TestVerbsPrivateMemoryIsStaged(t *testing.T) {
	d := labDevice(t)
	for _, c := range []struct {
		name, channels string
		long           bool
	}{
		{"on one channel", "1", false},
		{"with multifd", "2", true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.long {
				lab.Long(t)
			}
			p := d.proxies("--verify")
			var received func() uint64
			if isSoftRoCE() { // Soft-iWARP has no counters
				received = d.meter(t)
			}
			p.Send = []string{"--channels", c.channels}
			_, r := p.Migrate(t, running(t, lab.Guest{Backend: private}))
			lab.Placed(t, r, "ram", rdmaproto.Staged, "it is private memory, which no NIC can write")
			lab.MostlyDirect(t, r)
			between(t, "bytes written", r.BytesRDMA, 0, 0)
			between(t, "bytes pinned", r.PeakPinnedBytes, 0, 0)
			if received != nil {
				between(t, "bytes that the device has received", received(), max(dataSize, r.BytesDirect), 1<<40)
			}
			if r.Transport != "rdma" {
				t.Errorf("the transport is %s", r.Transport)
			}
			t.Log(summary(r))
		})
	}
}

// The proxies run on node 0, where the kernel puts a page unless something says otherwise.
func TestVerbsPrivatePagesLandOnQEMUsNode(t *testing.T) {
	d := labDevice(t)
	lab.Long(t)
	for _, c := range []struct {
		name  string
		await func(*testing.T, lab.Guest) *lab.VM
		node  int
	}{
		{"without a policy they land on the proxy's", func(t *testing.T, g lab.Guest) *lab.VM { return g.Await(t) }, 0},
		{"the backend is bound", func(t *testing.T, g lab.Guest) *lab.VM {
			g.Backend += ",host-nodes=1,policy=bind"
			return g.Await(t)
		}, 1},
		{"the process is bound", awaitBoundToNode1, 1},
		{"the process is in a cpuset", awaitInCpusetOfNode1, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			from := paused(t, lab.Guest{Backend: private})
			to, p := c.await(t, from.Guest), d.proxies()
			p.Prefix = []string{"taskset", "--cpu-list", "0"}
			sender, receiver := p.Start(t, from, to)
			r := lab.Completed(t, sender, receiver)
			lab.Placed(t, r, "ram", rdmaproto.Staged, "private memory")
			bytes := bytesByNode(t, to)
			between(t, "bytes on that node", bytes[c.node], dataSize, guestSize)
			if c.node == 1 { // QEMU without a policy may have loaded the probe's pages on either node
				between(t, "bytes on node 0", bytes[0], 0, 0)
			}
			lab.SameRAM(t, from, to)
		})
	}
}

// awaitBoundToNode1 does as `numactl --membind=1`: a child inherits its thread's policy.
func awaitBoundToNode1(t *testing.T, g lab.Guest) *lab.VM {
	const byDefault, bind = 0, 2
	setPolicy := func(mode uintptr, nodes uint64) {
		if _, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, mode, uintptr(unsafe.Pointer(&nodes)), 64); errno != 0 {
			t.Fatal(errno)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setPolicy(bind, 1<<1)
	defer setPolicy(byDefault, 0)
	return g.Await(t)
}

func awaitInCpusetOfNode1(t *testing.T, g lab.Guest) *lab.VM {
	root := lab.Mount(t, "-t", "cgroup2", "cgroup2")
	group := filepath.Join(root, "node1")
	sh(t, "echo +cpuset >%s/cgroup.subtree_control; mkdir %s; echo 1 >%[2]s/cpuset.mems", root, group)
	t.Cleanup(func() { lab.Check(t, os.Remove(group)) })
	g.Prefix = []string{"sh", "-ec", `echo $$ >"$0"/cgroup.procs; exec "$@"`, group}
	return g.Await(t)
}

var pagesOnNode = regexp.MustCompile(` N(\d+)=(\d+)`)

// bytesByNode says where the pages of a guest's RAM are.
func bytesByNode(t *testing.T, vm *lab.VM) map[int]uint64 {
	answer := strings.Fields(vm.Human("gpa2hva 0"))
	start := strings.TrimPrefix(answer[len(answer)-1], "0x")
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/numa_maps", vm.PID()))
	lab.Check(t, err)
	line := regexp.MustCompile(`(?m)^` + start + ` .*`).FindString(string(maps))
	t.Log(line)
	bytes := map[int]uint64{}
	for _, match := range pagesOnNode.FindAllStringSubmatch(line, -1) {
		node, _ := strconv.Atoi(match[1])
		pages, _ := strconv.ParseUint(match[2], 10, 64)
		bytes[node] = pages * page
	}
	return bytes
}
