package simulation

import (
	"fmt"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
)

// lockedMemory sizes the rings and the pinning budget. It is small, so that small
// streams make the rings wrap, and fixed, so that a seed means the same for every user.
const lockedMemory = 1 << 20

func TestMain(m *testing.M) {
	if err := lowerLockedMemory(); err != nil {
		fmt.Fprintln(os.Stderr, "seeds may run differently here: cannot set the locked-memory limit:", err)
	}
	_ = os.Setenv("GODEBUG", "tracebacklabels=1,"+os.Getenv("GODEBUG"))
	os.Exit(m.Run())
}

// lowerLockedMemory starts the test again if root's exemption must be given up.
func lowerLockedMemory() error {
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: lockedMemory, Max: lockedMemory}); err != nil || memlock.Limit() == lockedMemory {
		return err
	}
	runtime.LockOSThread() // capabilities belong to a thread
	if bounded, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_IPC_LOCK, 0, 0, 0); bounded == 0 {
		return fmt.Errorf("CAP_IPC_LOCK is inherited")
	}
	if err := unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_IPC_LOCK, 0, 0, 0); err != nil {
		return err
	}
	return unix.Exec("/proc/self/exe", os.Args, os.Environ())
}
