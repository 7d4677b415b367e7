package qemu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// If a multifd channel breaks first, QEMU may deadlock or abort: see package keeper.
// Both are races, so this looks at their cause in QEMU's trace.
func TestAKilledSenderFailsQEMUsMainChannelFirst(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g = small(g)
		from := g.Boot(t)
		from.Do("trace-event-set-state", lab.Args{"name": "migrate_set_state", "enable": true})
		from.Do("trace-event-set-state", lab.Args{"name": "multifd_send_error", "enable": true})
		sockets := socketsOf(from)
		s := newScene(t, channels(2), from, g.Await(t), laterPass)
		s.at(laterPass, func() {
			freeze(t, s.sender)
			lab.Eventually(t, "a multifd channel to wait in a write", func() bool { return waitsInWrite(from) })
			s.sender.Kill()
		})
		from.AwaitLog("new state fail")
		if before, _, _ := strings.Cut(from.Log(), "new state fail"); strings.Contains(before, "multifd_send_error") {
			t.Error("a multifd channel has failed first")
		}
		lab.Eventually(t, "QEMU to close its connections", func() bool { return socketsOf(from) == sockets })
		from.AwaitRunning()
		from.Converge()
		lab.Proxies{}.Migrate(t, from)
	})
}

func waitsInWrite(vm *lab.VM) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", vm.PID()))
	return slices.ContainsFunc(threads, func(thread string) bool {
		call, _ := os.ReadFile(thread)
		return strings.HasPrefix(string(call), fmt.Sprint(syscall.SYS_SENDMSG, " "))
	})
}
