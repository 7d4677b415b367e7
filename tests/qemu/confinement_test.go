package qemu_test

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// From another pid namespace, receive cannot read QEMU's command line, and so cannot
// know whether it has -S.
func TestAReceiverThatCannotSeeQEMULeavesTheGuestPaused(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][]string{"QEMU has -S": {"-S"}, "QEMU has no -S": nil} {
		run(t, name, func(t *testing.T) {
			lab.NeedRoot(t)
			g := small(lab.Guest{})
			s := &scene{t: t, from: g.Boot(t), to: g.Start(t, slices.Concat(options, []string{"-incoming", "defer"})...)}
			confined := lab.Proxies{Prefix: []string{lab.NeedProgram(t, "unshare"), "--pid", "--fork", "--mount-proc"}}
			receiver, address := confined.StartReceiver(t, "--qmp", s.to.QMP)
			lab.Completed(t, lab.Proxies{}.StartSender(t, address, "--qmp", s.from.QMP), receiver)
			s.arrivesAs(true)
			lab.Contains(t, receiver.Log(), "left paused")
		})
	}
}

// inChroot returns the guest in a QEMU that shuts itself into an empty folder.
func inChroot(t *testing.T, g lab.Guest) lab.Guest {
	lab.NeedRoot(t)
	root := lab.TempDir(t, "")
	g.Args = []string{"-run-with", "chroot=" + root}
	if g.QEMU == "7.2" {
		g.Args = []string{"-chroot", root}
	}
	return g
}

// Such a QEMU can reach no path of the proxy's. It can be given a descriptor, but that
// makes only one channel.
func TestAQEMUInAChrootMigratesByQMP(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name                string
			source, destination bool
		}{
			{"the source is confined", true, false},
			{"the destination is confined", false, true},
			{"both are confined", true, true},
		} {
			run(t, c.name, func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" || c.source && c.destination)
				source, destination := small(newest(g)), small(newest(g))
				if c.source {
					source = inChroot(t, source)
				}
				if c.destination {
					destination = inChroot(t, destination)
				}
				from, to := source.Boot(t), destination.Await(t)
				sender, receiver := lab.Proxies{}.Start(t, from, to)
				r := lab.Completed(t, sender, receiver)
				lab.Placed(t, r, "ram", rdmaproto.Staged, "TCP")
				lab.MostlyDirect(t, r)
				lab.Contains(t, sender.Log()+receiver.Log(), "one channel")
				lab.Arrived(t, from, to)
			})
		}
	})
}

func TestAReceiverThatIsOutOfDescriptorsDoesNotBlameQEMU(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, flag, message string }{
		{"as it prepares QEMU", "--qmp", "prepare"},
		{"as it connects to QEMU", "--to", "open"},
	} {
		run(t, c.name, func(t *testing.T) {
			g := small(lab.Guest{})
			s := &scene{t: t, from: g.Boot(t), to: g.Await(t)}
			target := s.to.QMP
			if c.flag == "--to" {
				target = listen(t, s.to, "unix")
			}
			var address string
			s.receiver, address = lab.Proxies{}.StartReceiver(t, c.flag, target)
			s.wire = lab.NewWire(t, address)
			hold := s.wire.HoldAt(lab.Message(c.message))
			s.sender = lab.Proxies{}.StartSender(t, s.wire.Address, "--qmp", s.from.QMP)
			hold.Do(t, func() {
				// It keeps the descriptors that it has, and gets no more.
				const standardStreams = 3
				lab.Check(t, unix.Prlimit(s.receiver.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: standardStreams, Max: standardStreams}, nil))
			})
			s.staysAtTheSource()
			cause := s.receiver.Report().Error
			lab.Contains(t, cause, "file descriptors")
			for _, blame := range []string{"is not waiting", "-incoming", "multifd settings", "its log says"} {
				if strings.Contains(cause, blame) {
					t.Errorf("receive blames QEMU: %s", cause)
				}
			}
		})
	}
}
