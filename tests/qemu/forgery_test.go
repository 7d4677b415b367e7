package qemu_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// forgeRunState puts what looks like the run state's section in the middle of hot pages,
// where the guest does not check. So it crosses in every pass, and in the last one just
// before the true section.
func forgeRunState(t *testing.T, vm *lab.VM, state string) {
	const pageSize, stride = 4096, 16 * 4096
	for page := 0; page < vm.Guest.Load.Hot; page += stride {
		lab.Write(t, vm, uint64(testguest.Base+page+pageSize/2), lab.RunStateMark(state))
	}
}

// The guest's memory is of a kind that the proxies relay, so they see its pages among the commands.
func TestGuestRAMCannotMakeTheProxiesIgnoreCtrlC(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, w := range []way{bySockets, fromSocket} {
			for _, interrupted := range []string{"send", "receive"} {
				run(t, "Ctrl-C for "+interrupted+" with "+w.String(), func(t *testing.T) {
					longUnless(t, (w == bySockets) == (g.QEMU == "7.2"))
					g := withBackend(small(newest(g)), lab.PrivateFile)
					from, to := bootForPostcopy(t, g), g.Await(t)
					to.Enable("postcopy-ram")
					forgeRunState(t, from, "running")
					s := w.start(t, lab.Proxies{}, from, to)
					from.AwaitPass(3)
					proxy := map[string]*lab.Process{"send": s.sender, "receive": s.receiver}[interrupted]
					proxy.Signal(syscall.SIGINT)
					lab.Eventually(t, "the proxy to exit", func() bool {
						if strings.Contains(proxy.Log(), "the migration goes on") {
							t.Fatal("the proxy believes that postcopy has begun")
						}
						return proxy.Exited()
					})
					s.staysAtTheSource("interrupted")
				})
			}
		}
	})
}

func TestGuestRAMCannotChooseTheRunState(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name, forged     string
			paused, postcopy bool
			options          []string
		}{
			{name: "a running guest that claims to be paused runs", forged: "paused"},
			{name: "a running guest that claims to be paused runs in postcopy", forged: "paused", postcopy: true},
			{name: "a running guest that claims to be paused runs when QEMU sends no run state", forged: "paused",
				options: []string{"-global", "migration.store-global-state=off"}},
			{name: "a paused guest that claims to run stays paused", forged: "running", paused: true},
		} {
			run(t, c.name, func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0")
				if g.QEMU == "11.1" && !c.paused && !c.postcopy {
					t.Skip("QEMU 11.1 loses a running guest's last writes if postcopy is enabled and not started")
				}
				g := withBackend(small(newest(g)), lab.PrivateFile)
				g.Args = c.options
				from := bootForPostcopy(t, g)
				from.Set(lab.Args{"max-postcopy-bandwidth": 0}) // forged pages follow the true section at once
				forgeRunState(t, from, c.forged)
				if c.paused {
					from.Do("stop", nil)
				}
				if !c.postcopy {
					from.Converge()
				}
				s := fromSocket.start(t, lab.Proxies{}, from, g.Start(t, "-incoming", "defer"))
				if c.postcopy {
					s.startPostcopy()
					s.completesByPostcopy()
				} else {
					lab.Completed(t, s.sender, s.receiver)
				}
				s.arrivesAs(c.paused)
			})
		}
	})
}
