package qemu_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const (
	linkLost = "waiting for the link to come back"
	linkBack = "the link is back"
	// beyondSwitchover is an outage that a stopped guest would not be made to wait for.
	beyondSwitchover = 3500 * time.Millisecond
)

// blackHole loses all that the open connections carry, and tells neither end.
func blackHole(w *lab.Wire) {
	w.SetSilent(true)
	w.SetSilent(false)
}

// awaitReconnects waits until n outages are over.
func (s *scene) awaitReconnects(n int) {
	s.t.Helper()
	for _, proxy := range []*lab.Process{s.sender, s.receiver} {
		proxy.AwaitLog(fmt.Sprintf("(?s)(.*%s){%d}", linkBack, n))
	}
}

// resumed checks that the migration completes, and has counted its outages.
func (s *scene) resumed(outages int) {
	s.t.Helper()
	sent := lab.Completed(s.t, s.sender, s.receiver)
	if received := s.receiver.Report(); sent.Reconnects != outages || received.Reconnects != outages {
		s.t.Errorf("the reports count %d and %d reconnects for %d outages", sent.Reconnects, received.Reconnects, outages)
	}
}

func startScene(t *testing.T, p lab.Proxies, g lab.Guest, held phase) *scene {
	g = held.guest(g)
	return newScene(t, p, g.Boot(t), g.Start(t, "-incoming", "defer"), held)
}

func TestOneMigrationOutlastsResetAfterReset(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, backend := range []string{lab.Shared, lab.Private, lab.PrivateFile} {
			for _, n := range []int{1, 3} {
				run(t, fmt.Sprintf("%s on %d channels", strings.Split(backend, ",")[0], n), func(t *testing.T) {
					longUnless(t, backend != lab.Private || g.QEMU == "10.0" && n == 1)
					g := small(newest(g))
					g.Backend = backend
					held := []phase{setUp, firstPass, laterPass, switchover, deviceState, finish}
					s := newScene(t, channels(n), g.Boot(t), g.Await(t), held...)
					for i, p := range held {
						s.at(p, func() {
							s.awaitReconnects(i)
							s.wire.Reset()
						})
						if p == laterPass {
							s.from.Converge()
						}
					}
					s.resumed(len(held))
					lab.Arrived(t, s.from, s.to)
				})
			}
		}
	})
}

func TestAResetIsResumedInTheRemainingPhases(t *testing.T) {
	t.Parallel()
	for _, p := range []phase{lastPass, finishReply} {
		run(t, p.String(), func(t *testing.T) {
			s := startScene(t, lab.Proxies{}, lab.Guest{}, p)
			s.at(p, s.wire.Reset)
			s.resumed(1)
			s.runsAtTheDestination()
		})
	}
}

func TestHeartbeatsFindABlackHoleInAnyPhase(t *testing.T) {
	t.Parallel()
	for _, p := range phases {
		run(t, p.String(), func(t *testing.T) {
			if p != firstPass && p != switchover && p != finishReply {
				lab.Long(t)
			}
			s := startScene(t, lab.Proxies{}, lab.Guest{}, p)
			s.at(p, func() { blackHole(s.wire) })
			if p < lastPass {
				s.from.Converge()
			}
			s.resumed(1)
			lab.Contains(t, s.sender.Log(), "nothing heard from the peer for 4s")
			s.runsAtTheDestination()
		})
	}
}

func TestARunningGuestWaitsOutALongOutage(t *testing.T) {
	t.Parallel()
	s := startScene(t, lab.Proxies{}, lab.Guest{}, firstPass)
	s.at(firstPass, func() { s.wire.SetDown(true) })
	s.sender.AwaitLog(linkLost)
	time.Sleep(beyondSwitchover)
	s.from.AwaitRunning()
	s.wire.SetDown(false)
	s.awaitReconnects(1)
	s.from.Converge()
	s.resumed(1)
	s.runsAtTheDestination()
}

func TestByDefaultARunningGuestOutlastsALongSilence(t *testing.T) {
	lab.Long(t)
	t.Parallel()
	s := startScene(t, lab.Proxies{}, lab.Guest{}, firstPass)
	s.at(firstPass, func() { s.wire.SetSilent(true) })
	time.Sleep(45 * time.Second)
	s.from.AwaitRunning()
	s.wire.SetSilent(false)
	s.awaitReconnects(1)
	s.from.Converge()
	s.resumed(1)
	s.runsAtTheDestination()
}

func TestByDefaultSendGivesUpSoonOnAKilledReceiver(t *testing.T) {
	t.Parallel()
	g := small(lab.Guest{})
	from := g.Boot(t)
	from.Prolong()
	sender, receiver := lab.Proxies{}.Start(t, from, g.Await(t))
	from.AwaitPass(2)
	receiver.Kill()
	sender.Expect(1, "within 5s, since nothing listens")
	from.AwaitRunning()
}

func TestPostcopyOutlastsAResetAfterASignal(t *testing.T) {
	t.Parallel()
	s := inPostcopy(t, lab.Proxies{}, lab.Guest{})
	for _, proxy := range []*lab.Process{s.sender, s.receiver} {
		proxy.Signal(syscall.SIGINT)
		proxy.AwaitLog("the migration goes on")
	}
	s.wire.Reset()
	s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
	s.resumed(1)
	s.runsAtTheDestination()
}

// The wire cannot read these streams, so QEMU tells the phase.
func TestEncryptedStreamsResume(t *testing.T) {
	t.Parallel()
	for _, encrypts := range []string{"the proxies", "QEMU"} {
		run(t, "with TLS by "+encrypts, func(t *testing.T) {
			g, p := small(lab.Guest{}), lab.Proxies{}
			from, to := g.Boot(t), g.Await(t)
			if encrypts == "QEMU" {
				useQEMUsTLS(t, from, to)
			} else {
				p.Both = []string{"--tls-dir", certificates(t)}
			}
			from.Prolong()
			from.Enable("pause-before-switchover")
			s := newScene(t, p, from, to)
			s.wire.HoldAt(lab.AfterBytes(2*MiB)).Do(t, s.wire.Reset)
			s.awaitReconnects(1)

			from.AwaitPass(3)
			blackHole(s.wire)
			s.awaitReconnects(2)

			from.Converge()
			from.AwaitMigration("pre-switchover")
			s.wire.Reset()
			from.Do("migrate-continue", lab.Args{"state": "pre-switchover"})
			s.resumed(3)
			if s.sender.Report().Encrypted != (encrypts != "QEMU") {
				t.Errorf("report: %s", s.sender.Output())
			}
			lab.Arrived(t, from, to)
		})
	}
}

func TestPostcopyWaitsOutALongSilence(t *testing.T) {
	t.Parallel()
	s := inPostcopy(t, lab.Proxies{}, lab.Guest{})
	s.wire.SetSilent(true)
	s.sender.AwaitLog(linkLost)
	time.Sleep(beyondSwitchover)
	s.wire.SetSilent(false)
	s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
	s.resumed(1)
	s.runsAtTheDestination()
}

func TestALinkThatStaysDownEndsTheMigration(t *testing.T) {
	t.Parallel()
	timeout := func(d string) []string { return []string{"--resume-timeout", d} }
	for _, c := range []struct {
		name    string
		proxies lab.Proxies
		phase   phase
		message string
	}{
		{"at once if send has a timeout of 0", lab.Proxies{Send: timeout("0")}, firstPass, "lost the peer proxy: "},
		{"at once if receive has a timeout of 0", lab.Proxies{Receive: timeout("0")}, firstPass, "lost the peer proxy: "},
		{"after the shorter of the two timeouts", lab.Proxies{Send: timeout("1h"), Receive: timeout("500ms")}, firstPass, "did not come back within 500ms: "},
		{"sooner in the last pass", lab.Proxies{Both: timeout("1h")}, lastPass, "did not come back within 3s of switchover: "},
		{"sooner while the devices are loaded", lab.Proxies{Both: timeout("1h")}, deviceState, "did not come back within 3s of switchover: "},
	} {
		run(t, c.name, func(t *testing.T) {
			s := startScene(t, c.proxies, lab.Guest{}, c.phase)
			s.at(c.phase, func() { s.wire.SetDown(true) })
			proxies := []*lab.Process{s.sender, s.receiver}
			if c.phase == lastPass { // the receiver may not have heard that the guest has stopped
				proxies = proxies[:1]
			}
			for _, proxy := range proxies {
				if proxy.Expect(1, c.message); strings.Contains(proxy.Log(), linkLost) == strings.HasPrefix(c.name, "at once") {
					t.Errorf("the proxy should wait unless the timeout is 0:\n%s", proxy.Log())
				}
			}
			s.from.AwaitRunning()
			s.neverTwice()
		})
	}
}

func TestARestartedReceiverIsNotResumed(t *testing.T) {
	t.Parallel()
	p := lab.Proxies{Both: []string{"--resume-timeout", "1h"}}
	s := startScene(t, p, lab.Guest{}, firstPass)
	p.Listen = s.receiver.AwaitLog(`listening.* address=(\S+)\n`)
	s.at(firstPass, s.receiver.Kill)
	to := s.from.Guest.Await(t)
	receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
	s.sender.Expect(1, "no such migration")

	s.from.Converge()
	lab.Completed(t, p.StartSender(t, address, "--qmp", s.from.QMP), receiver)
	lab.Arrived(t, s.from, to)
}
