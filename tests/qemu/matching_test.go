package qemu_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// Some settings must be the same in both QEMUs. With send --from, nobody tells the
// destination's proxy of them: it has to find each one out, or fail and name it.

func TestSwitchoverAckAtTheSourceAloneCompletes(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"10.0", "11.1"} {
		for _, machine := range []string{"pc-i440fx-7.2", "pc"} {
			run(t, "QEMU "+release+" with machine "+machine, func(t *testing.T) {
				g := small(lab.Guest{QEMU: release, Machine: machine})
				from, to := g.Boot(t), g.Await(t)
				from.Enable("return-path", "switchover-ack")
				s := fromSocket.start(t, lab.Proxies{}, from, to)
				lab.MostlyDirect(t, lab.Completed(t, s.sender, s.receiver))
				lab.Arrived(t, from, to)
			})
		}
	}
}

func TestMultifdCompressionMustMatch(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name, backend string
			onBoth        bool
		}{
			{"at the source alone it is named, with shared memory", lab.Shared, false},
			{"at the source alone it is named, with private memory", lab.Private, false},
			{"on both sides it completes, with shared memory", lab.Shared, true},
			{"on both sides it completes, with private memory", lab.Private, true},
			{"at the source alone it is named, with memory that is relayed", lab.PrivateFile, false},
		} {
			run(t, c.name, func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0")
				g := small(newest(g))
				g.Backend = c.backend
				from, to := g.Boot(t), g.Await(t)
				compression := lab.Args{"multifd-compression": "zstd"}
				from.Enable("multifd", "return-path") // without a return path, QEMU may complete before it hears of a failure
				from.Set(compression)
				if c.onBoth {
					to.Set(compression)
				}
				s := fromSocket.start(t, lab.Proxies{}, from, to)
				if !c.onBoth {
					s.staysAtTheSource("multifd-compression")
					return
				}
				nothingPlaced(t, lab.Completed(t, s.sender, s.receiver))
				lab.Arrived(t, from, to)
			})
		}
	})
}

func TestPostcopyPreemptMustMatch(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for name, onBoth := range map[string]bool{"at the source alone it is found out or named": false, "on both sides it completes": true} {
			run(t, name, func(t *testing.T) {
				g := small(newest(g))
				from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
				from.Enable("postcopy-preempt")
				if onBoth {
					to.Enable("postcopy-ram", "postcopy-preempt")
				}
				s := fromSocket.start(t, lab.Proxies{}, from, to)
				s.startPostcopy()
				// QEMU 7.2 connects the preempt channel at the start. Later releases do so
				// only now, when the destination's capabilities can no longer be changed.
				if !onBoth && g.QEMU != "7.2" {
					s.staysAtTheSource("postcopy-preempt")
					return
				}
				s.completesByPostcopy()
				s.runsAtTheDestination()
			})
		}
	})
}
