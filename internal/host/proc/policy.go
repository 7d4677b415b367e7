package proc

import (
	"bufio"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxNodes = 1024

// policy is a thread's NUMA policy, as set_mempolicy(2) has it.
//
// A page that one process faults into another follows the policy of its mapping, if that has
// one. But the default policy and the cpuset are those of the thread that takes the fault.
type policy struct {
	mode  int32
	nodes [maxNodes / 64]uint64
}

// policyModes has the kernel's number for each name in numa_maps.
var policyModes = map[string]int32{"prefer": 1, "bind": 2, "interleave": 3, "prefer (many)": 5, "weighted interleave": 6}

var (
	// Neither the heap nor the stack has a policy of its own, so they show the process's.
	defaultPolicyLine = regexp.MustCompile(`^[0-9a-f]+ ([a-z ()]+?)(?:=[a-z|]+)?(?::([0-9,-]+))? (?:heap|stack)\b`)
	allowedNodesLine  = regexp.MustCompile(`Mems_allowed_list:\s*(\S+)`)
)

// policy returns what makes a thread of this process allocate as p does, or nil if it
// does so already.
func (p PID) policy() *policy {
	maps, _ := os.Open(fmt.Sprintf("/proc/%d/numa_maps", p)) // a kernel without NUMA has none
	defer maps.Close()
	// Each line walks the page tables of its mapping, so no more are read than needed.
	for lines := bufio.NewScanner(maps); lines.Scan(); {
		if match := defaultPolicyLine.FindStringSubmatch(lines.Text()); match != nil {
			return choosePolicy(match[1], match[2], p.allowedNodes(), PID(os.Getpid()).allowedNodes())
		}
	}
	return nil
}

func (p PID) allowedNodes() string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p))
	if match := allowedNodesLine.FindSubmatch(status); match != nil {
		return string(match[1])
	}
	return ""
}

// choosePolicy takes a process's policy, the nodes of its cpuset, and those of this one's.
func choosePolicy(mode, nodes, allowed, ownAllowed string) *policy {
	if policyModes[mode] == 0 {
		if allowed == ownAllowed {
			return nil
		}
		mode, nodes = "bind", allowed
	}
	chosen := &policy{mode: policyModes[mode]}
	for span := range strings.SplitSeq(nodes, ",") {
		first, last := 0, -1
		if found, _ := fmt.Sscanf(span, "%d-%d", &first, &last); found == 1 {
			last = first
		}
		for node := first; node <= min(last, maxNodes-1); node++ {
			chosen.nodes[node/64] |= 1 << (node % 64)
		}
	}
	return chosen
}

// apply runs do under the policy, which may be nil.
func (p *policy) apply(do func() error) error {
	if p == nil {
		return do()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before policy
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&before.mode)), uintptr(unsafe.Pointer(&before.nodes)), maxNodes, 0, 0, 0)
	if errno == 0 {
		errno = p.set()
	}
	if errno != 0 {
		return fmt.Errorf("take on its NUMA policy: %w", errno)
	}
	defer before.set() //nolint:errcheck // the thread has had it before
	return do()
}

func (p *policy) set() unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, uintptr(p.mode), uintptr(unsafe.Pointer(&p.nodes)), maxNodes+1)
	return errno
}
