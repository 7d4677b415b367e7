package lab

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// AllowHugePages lets the kernel make huge pages on demand, for the test's time. Tests
// take turns at that, even across processes, so that each puts back what it has found.
func AllowHugePages(t testing.TB, count int) {
	const setting = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages"
	NeedRoot(t)
	lock, err := os.Open(setting)
	Need(t, err == nil, "a kernel with huge pages of 2 MiB")
	t.Cleanup(func() { _ = lock.Close() })
	Check(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	before, err := os.ReadFile(setting)
	Check(t, err)
	var allowed int
	_, _ = fmt.Sscan(string(before), &allowed)
	Need(t, os.WriteFile(setting, fmt.Append(nil, allowed+count), 0) == nil, "the right to write "+setting)
	t.Cleanup(func() { Check(t, os.WriteFile(setting, before, 0)) })
}
