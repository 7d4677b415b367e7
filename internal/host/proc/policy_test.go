package proc

import (
	"os"
	"runtime"
	"strings"
	"testing"
)

func TestAWriterTakesOnThePolicyOrTheCpusetOfTheProcess(t *testing.T) {
	for name, c := range map[string]struct {
		line, allowed string
		mode          int32
		nodes         uint64
	}{
		"no policy, in the same cpuset":   {"55d0 default heap anon=3 N0=3", "0-3", 0, 0},
		"no policy, in a smaller cpuset":  {"55d0 default heap anon=3 N0=3", "1,3", 2, 0b1010},
		"local, in a smaller cpuset":      {"55d0 local heap anon=3 N0=3", "2", 2, 0b100},
		"bound":                           {"55d0 bind:1-2 heap anon=3 N1=3", "0-3", 2, 0b110},
		"bound, with flags":               {"55d0 bind=static|balancing:0,2-3 stack anon=3", "0-3", 2, 0b1101},
		"interleaved":                     {"55d0 interleave:0-3 heap", "0-3", 3, 0b1111},
		"preferring one node":             {"55d0 prefer:3 heap anon=3", "0-3", 1, 0b1000},
		"preferring many, with its space": {"55d0 prefer (many):0-1 heap anon=3", "0-3", 5, 0b11},
	} {
		match := defaultPolicyLine.FindStringSubmatch(c.line)
		if match == nil {
			t.Errorf("%s: the line is not understood", name)
			continue
		}
		var got policy
		if p := choosePolicy(match[1], match[2], c.allowed, "0-3"); p != nil {
			got = *p
		}
		if got.mode != c.mode || got.nodes[0] != c.nodes {
			t.Errorf("%s: got mode %d on nodes %b", name, got.mode, got.nodes[0])
		}
	}
}

func TestAThreadHasAPolicyOnlyWhileItWrites(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	isBound := func() bool {
		text, err := os.ReadFile("/proc/thread-self/numa_maps")
		if err != nil {
			t.Skip("needs a kernel with NUMA")
		}
		return strings.Contains(string(text), " bind:")
	}
	if isBound() {
		t.Skip("needs to be started without a NUMA policy")
	}
	var during bool
	err := choosePolicy("bind", PID(os.Getpid()).allowedNodes(), "", "").apply(func() error {
		during = isBound()
		return nil
	})
	if err != nil || !during || isBound() {
		t.Errorf("bound is %v during the write and %v after it, with %v", during, isBound(), err)
	}
}
