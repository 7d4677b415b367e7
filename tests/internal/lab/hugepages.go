package lab

import (
	"fmt"
	"os"
	"testing"
)

// AllowHugePages lets the kernel make huge pages on demand, for the test's time.
func AllowHugePages(t testing.TB, count int) {
	const setting = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages"
	NeedRoot(t)
	before, err := os.ReadFile(setting)
	Need(t, err == nil, "a kernel with huge pages of 2 MiB")
	var allowed int
	_, _ = fmt.Sscan(string(before), &allowed)
	Need(t, os.WriteFile(setting, fmt.Append(nil, allowed+count), 0) == nil, "the right to write "+setting)
	t.Cleanup(func() { Check(t, os.WriteFile(setting, before, 0)) })
}
