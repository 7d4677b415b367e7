// Package memlock tells how much memory this process may pin.
package memlock

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlimited is the limit of a process that has none.
const Unlimited = math.MaxInt64

// Limit returns the locked-memory limit as the kernel will apply it.
func Limit() uint64 {
	var limit unix.Rlimit
	if exempt() || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return Unlimited
	}
	return min(limit.Cur, Unlimited)
}

// exempt says whether the process has CAP_IPC_LOCK, which counts only in the
// first user namespace.
func exempt() bool {
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) != nil {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map")
	firstNamespace := err != nil || strings.Join(strings.Fields(string(users)), " ") == "0 0 4294967295"
	return firstNamespace && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// Pinned returns what the process has pinned, by the kernel's count.
func Pinned() uint64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, field, _ := bytes.Cut(status, []byte("VmPin:"))
	var kib uint64
	_, _ = fmt.Sscan(string(field), &kib)
	return kib << 10
}

// Spare returns how much more a process should pin. It leaves an eighth of the
// limit for the buffers and queues of connections yet to come.
func Spare(limit, pinned uint64) uint64 {
	if limit == Unlimited {
		return Unlimited
	}
	limit -= limit / 8
	return limit - min(limit, pinned)
}
