package qemu_test

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// bindChildren gives the processes that start starts the memory policy of numactl --membind.
func bindChildren(t *testing.T, node int, start func()) {
	const byDefault, bind, maskBits = 0, 2, 64
	set := func(mode uintptr, mask uint64) {
		if _, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, mode, uintptr(unsafe.Pointer(&mask)), maskBits); errno != 0 {
			t.Fatal(errno)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	set(bind, 1<<node)
	defer set(byDefault, 0)
	start()
}

// The test runs itself again in a virtual machine with two nodes. Its processor is on node 0,
// so that is where the proxy's writes would allocate by themselves.
func TestPrivateMemoryLandsOnQEMUsHostNode(t *testing.T) {
	if os.Getenv("RDMA_VM") == "" {
		t.Parallel()
		lab.Long(t)
		self, err := os.Executable()
		lab.Check(t, err)
		command := []string{lab.Script("rdma-vm"), "--kernel", lab.Item(t, "kernel-6.12"), "--cpus", "1", "--mem", "2048", "--timeout", "1200"}
		for _, option := range []string{
			"-object", "memory-backend-ram,id=near,size=1G", "-numa", "node,memdev=near,cpus=0",
			"-object", "memory-backend-ram,id=far,size=1G", "-numa", "node,memdev=far",
		} {
			command = append(command, "--qemu", option)
		}
		vm := lab.Start(t, append(command, "--", "env", "CI=true", "QRDMA_LAB="+lab.Item(t, "qemu-10.0")+"/..",
			"QRDMA_TEST_BINARY="+lab.Binary, self, "-test.v", "-test.timeout=0", "-test.run=^"+t.Name()+"$")...)
		if code := vm.WaitFor(time.Hour); code != 0 {
			t.Fatalf("the machine exited with %d:\n%s", code, vm.Output())
		}
		lab.Contains(t, vm.Output(), "--- PASS: "+t.Name())
		return
	}

	g := private(lab.Guest{})
	for _, c := range []struct {
		name  string
		node  int
		await func(*testing.T) *lab.VM
	}{
		{"without a binding it is near", 0, func(t *testing.T) *lab.VM { return g.Await(t) }},
		{"host-nodes holds", 1, func(t *testing.T) *lab.VM {
			return withBackend(g, lab.Private+",policy=bind,host-nodes=1").Await(t)
		}},
		{"QEMU's own memory policy holds", 1, func(t *testing.T) (to *lab.VM) {
			bindChildren(t, 1, func() { to = g.Await(t) })
			return to
		}},
		{"QEMU's cpuset holds", 1, func(t *testing.T) *lab.VM {
			groups := lab.Mount(t, "-t", "cgroup2", "cgroup2")
			lab.Check(t, os.WriteFile(groups+"/cgroup.subtree_control", []byte("+cpuset"), 0))
			lab.Check(t, os.Mkdir(groups+"/qemu", 0o755))
			lab.Check(t, os.WriteFile(groups+"/qemu/cpuset.mems", []byte("1"), 0))
			confined := g
			confined.Prefix = []string{"sh", "-c", `echo $$ >"$0" && exec "$@"`, groups + "/qemu/cgroup.procs"}
			return confined.Await(t)
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			from, to := g.Boot(t), c.await(t)
			from.Do("stop", nil) // one emulated processor cannot keep up with it
			sender, receiver := channels(1).Start(t, from, to)
			lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Staged, isPrivate)
			ram := lab.MappingOf(t, to, 0)
			if all := fmt.Sprintf("N%d=%d", c.node, ram.Size("Rss")/4096); !slices.Contains(ram.NUMA(), all) {
				t.Errorf("numa_maps has %q, want %s", ram.NUMA(), all)
			}
			lab.SameRAM(t, from, to)
		})
	}
}
