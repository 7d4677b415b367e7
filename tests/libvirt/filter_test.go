package libvirt_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// unitSetting returns a value from the packaged unit.
func unitSetting(t *testing.T, key string) string {
	t.Helper()
	unit, err := os.ReadFile(filepath.Join(lab.Root(), "configs/qrdma-proxy.service"))
	lab.Check(t, err)
	lines := regexp.MustCompile(`(?m)^`+key+`=(.*)`).FindAllSubmatch(unit, -1)
	if len(lines) != 1 {
		t.Fatalf("the unit has %d lines for %s, and the tests read one", len(lines), key)
	}
	return string(lines[0][1])
}

// allowedCalls returns the names in the unit's SystemCallFilter, with systemd's groups expanded.
func allowedCalls(t *testing.T) map[string]bool {
	t.Helper()
	groups := map[string][]string{}
	var group string
	for line := range strings.Lines(lab.Run(t, lab.NeedProgram(t, "systemd-analyze"), "syscall-filter", "--no-pager")) {
		if name := strings.TrimSpace(line); strings.HasPrefix(line, "@") {
			group = name
		} else if name != "" && name[0] != '#' {
			groups[group] = append(groups[group], name)
		}
	}
	allowed := map[string]bool{}
	for names := strings.Fields(unitSetting(t, "SystemCallFilter")); len(names) > 0; names = names[1:] {
		allowed[names[0]] = true
		names = append(names, groups[names[0]]...)
	}
	return allowed
}

var builtFilter []unix.SockFilter

// unitFilter returns the unit's SystemCallFilter as a program for seccomp. The hosts have no
// systemd to apply it.
func unitFilter(t *testing.T) []unix.SockFilter {
	t.Helper()
	if builtFilter != nil {
		return builtFilter
	}
	allowed := allowedCalls(t)
	macros := lab.Run(t, lab.NeedProgram(t, "gcc"), "-E", "-dM", "-include", "sys/syscall.h", "-x", "c", os.DevNull)
	program := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}} // the call's number
	for _, macro := range regexp.MustCompile(`(?m)^#define __NR_(\w+) (\d+)$`).FindAllStringSubmatch(macros, -1) {
		number, err := strconv.ParseUint(macro[2], 10, 32)
		lab.Check(t, err)
		if allowed[macro[1]] {
			program = append(program,
				unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(number), Jf: 1},
				unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
		}
	}
	builtFilter = append(program, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)})
	return builtFilter
}

// applyFilter binds the calling thread and its children for good.
func applyFilter(filter []unix.SockFilter) error {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

// Every daemon of these tests runs like this, so each of them shows that the unit allows enough.
func TestDaemonsAreConfinedAsByTheUnit(t *testing.T) {
	a, _ := idleHosts(t)
	// The first needs a call that the filter lacks, and no capability. The second is the other way round.
	for _, command := range [][]string{{"strace", "--output", os.DevNull, "true"}, {"nice", "-n", "-1", "true"}} {
		if free := a.start(command...); free.Wait() != 0 || free.Log() != "" {
			t.Fatalf("%q fails without confinement", command)
		}
		confined := a.startConfined(nil, command...)
		confined.Wait()
		if log := confined.Log(); !strings.Contains(log, "not permitted") && !strings.Contains(log, "Permission denied") {
			t.Errorf("%q is not refused: %s", command, log)
		}
	}
}
