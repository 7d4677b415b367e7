package verbs_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// inVM runs the named tests in one virtual machine, or all TestVerbs… with none.
func inVM(t *testing.T, kernel string, options []string, tests ...string) {
	lab.Need(t, rdma.Built, "a build with cgo")
	lab.NeedProgram(t, "qemu-system-x86_64")
	if os.Getenv("RDMA_VM") != "" {
		t.Skip("this is the virtual machine")
	}
	t.Parallel()
	self, err := os.Executable()
	lab.Check(t, err)
	kernel, out := lab.Item(t, kernel), t.TempDir()
	pattern := "^TestVerbs"
	if len(tests) > 0 {
		pattern += "(" + strings.Join(tests, "|") + ")$"
	}
	command := exec.Command(lab.Script("rdma-vm"), slices.Concat([]string{"--kernel", kernel, "--out", out, "--cpus", "1", "--timeout", "3000",
		// Emulation is slow at a second processor, "rep movsb", five-level page tables,
		// and translating a program again for each address that it is loaded at.
		"--qemu", "-cpu", "--qemu", "max,erms=off,la57=off", "--append", "init_on_alloc=0 norandmaps transparent_hugepage=never memmap=128M!1G",
		"--module", "nd_e820", "--module", "nd_pmem", "--module", "ext4"}, options,
		[]string{"--", "env", "CI=true", "QRDMA_TEST_BINARY=" + lab.Binary, "QRDMA_LAB=" + filepath.Dir(kernel),
			"QRDMA_TEST_LONG=" + os.Getenv("QRDMA_TEST_LONG"), self, "-test.v", "-test.run", pattern})...)
	// Linux shares the CPUs among sessions first. In that of make, the machine would get so small a
	// part beside the other suites that the proxies in it time out.
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	vm := lab.StartCmd(t, command)
	code := vm.WaitFor(time.Hour)
	t.Log("\n" + vm.Output())
	if code != 0 {
		console, _ := os.ReadFile(filepath.Join(out, "console.log"))
		t.Fatalf("the tests exited with %d; the kernel's log ends:\n%s", code, console[max(0, len(console)-4000):])
	}
	for _, name := range append(tests, "Hardware") {
		lab.Contains(t, vm.Output(), "--- PASS: TestVerbs"+name+" ")
	}
	if skips := regexp.MustCompile(`--- SKIP`).FindAllString(vm.Output(), -1); len(skips) != strings.Count(vm.Output(), "a long test") {
		t.Error("a test was skipped, and not for being long")
	}
}

func isLong() bool { return os.Getenv("QRDMA_TEST_LONG") != "" }

func TestOnLinuxWithODP(t *testing.T) {
	options := []string{"--module", "sch_netem", "--module", "sch_plug", "--module", "bonding", "--module", "8021q", "--module", "bridge", "--module", "macvlan"}
	if !isLong() {
		inVM(t, "kernel-odp", options)
		return
	}
	// Two NUMA nodes of one processor each, and a NIC on the second that leads nowhere.
	for _, arg := range strings.Fields(`-object memory-backend-ram,id=m0,size=1536M -numa node,memdev=m0,cpus=0
		-object memory-backend-ram,id=m1,size=512M -numa node,memdev=m1,cpus=1
		-device pxb,id=far,bus_nr=8,numa_node=1 -device e1000,bus=far,addr=1,romfile=`) {
		options = append(options, "--qemu", arg)
	}
	inVM(t, "kernel-odp", append(options, "--cpus", "2", "--module", "e1000"))
}

// This kernel's Soft-RoCE does not work in network namespaces, so it has one host.
func TestOnLinuxWithoutODP(t *testing.T) {
	tests := []string{"Hardware", "BackingFiles"}
	if isLong() {
		tests = append(tests, "Registration", "Tokens", "Timers", "TheFenceNeedsNoDestruction")
	}
	inVM(t, "kernel-6.12", []string{"--module", "crc32c_generic"}, tests...)
}

func TestOnSoftIWARP(t *testing.T) {
	lab.Long(t)
	lab.Item(t, "siw")
	inVM(t, "kernel-6.12", []string{"--driver", "siw"},
		"Hardware", "Registration", "Tokens", "ABadWriteIsExplained", "TheFenceNeedsNoDestruction", "PrivateMemoryIsStaged", "DoctorProvesTheLink")
}
