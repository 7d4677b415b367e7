// Package numa keeps memory and threads near a device.
package numa

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Node is a NUMA node. Its methods are hints, and do nothing on Anywhere.
type Node int

// Anywhere is the node of a device that has none, or of a host that has only one.
const Anywhere Node = -1

// Of returns the node of the first of these sysfs devices that has one.
func Of(devices ...string) Node {
	if nodes, _ := filepath.Glob("/sys/devices/system/node/node[0-9]*"); len(nodes) < 2 {
		return Anywhere
	}
	for _, device := range devices {
		text, _ := os.ReadFile(filepath.Join(device, "numa_node"))
		if node, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && node >= 0 {
			return Node(node)
		}
	}
	return Anywhere
}

// placing lets one move run at a time. A move skips the pages that another has in hand, and
// its caller would pin them where they are.
var placing sync.Mutex

// Place moves a mapping to the node, and has its later pages come from there.
func (n Node) Place(mem []byte) {
	const preferred, move = 1, 2 // MPOL_PREFERRED, MPOL_MF_MOVE
	if n == Anywhere {
		return
	}
	placing.Lock()
	defer placing.Unlock()
	mask := make([]uint64, n/64+1)
	mask[n/64] = 1 << (n % 64)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)),
		preferred, uintptr(unsafe.Pointer(&mask[0])), uintptr(64*len(mask)+1), move)
}

// Enter keeps the calling goroutine on the node's processors until it ends. Its
// thread ends with it, so no other goroutine inherits the restriction.
func (n Node) Enter() {
	if n == Anywhere {
		return
	}
	cpus, _ := filepath.Glob(fmt.Sprintf("/sys/devices/system/node/node%d/cpu[0-9]*", n))
	var allowed, near unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed)
	for _, path := range cpus {
		if cpu, err := strconv.Atoi(strings.TrimPrefix(filepath.Base(path), "cpu")); err == nil && allowed.IsSet(cpu) {
			near.Set(cpu)
		}
	}
	if near.Count() > 0 {
		runtime.LockOSThread()
		_ = unix.SchedSetaffinity(0, &near)
	}
}
