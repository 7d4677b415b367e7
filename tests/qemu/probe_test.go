package qemu_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// A QEMU can be busy for long before it loads the probe's pages, as when it
// preallocates virtio-mem. That says nothing about whether its memory is shared.
func TestABusyDestinationStillGetsItsPagesPlaced(t *testing.T) {
	t.Parallel()
	for _, busy := range []time.Duration{11 * time.Second, 25 * time.Second} {
		for _, c := range []struct {
			release  string
			way      way
			channels int
			inCI     bool
		}{
			{"7.2", byQMP, 1, false},
			{"7.2", byQMP, 2, false},
			{"7.2", toSocket, 1, true},
			{"7.2", toSocket, 2, false},
			{"10.0", byQMP, 1, false},
			{"10.0", byQMP, 2, true},
			{"10.0", toSocket, 1, false},
			{"10.0", toSocket, 2, false},
		} {
			run(t, fmt.Sprintf("QEMU %s is frozen for %v with %v on %d channels", c.release, busy, c.way, c.channels), func(t *testing.T) {
				longUnless(t, c.inCI && busy == 11*time.Second)
				g := small(newest(lab.Guest{QEMU: c.release}))
				from, to := g.Boot(t), g.Await(t)
				if c.channels > 1 {
					from.Enable("multifd")
					to.Enable("multifd")
				}
				s := c.way.start(t, channels(c.channels), from, to, setUp)
				s.at(setUp, func() {
					from.Converge()
					freeze(t, to.Process)
				})
				time.Sleep(busy)
				to.Signal(syscall.SIGCONT)
				r := lab.Completed(t, s.sender, s.receiver)
				lab.Placed(t, r, "ram", rdmaproto.Staged, "TCP")
				lab.MostlyDirect(t, r)
				lab.Arrived(t, from, to)
			})
		}
	}
}

// The probe's page never shows in the shared mapping, however long the proxy looks.
func TestAPrivateBlockBesideASharedMappingOfItsSizeIsNotTakenForIt(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, release string
		size          int
		device        []string
	}{
		{"an unused backend on QEMU 7.2", "7.2", 16*MiB + lab.OddSize, nil},
		{"an unused backend on QEMU 10.0", "10.0", 16*MiB + lab.OddSize, nil},
		{"an ivshmem device on QEMU 10.0", "10.0", 16 * MiB, []string{"-device", "ivshmem-plain,memdev=other,master=on"}},
	} {
		for _, n := range []int{1, 2} {
			run(t, fmt.Sprintf("%s on %d channels", c.name, n), func(t *testing.T) {
				longUnless(t, (n == 1) == (c.release == "7.2"))
				g := small(newest(lab.Guest{QEMU: c.release, Backend: "memory-backend-ram"}))
				g.Size = c.size
				g.Args = append([]string{"-object", fmt.Sprint("memory-backend-memfd,share=on,id=other,size=", c.size)}, c.device...)
				_, r := channels(n).Migrate(t, g.Boot(t))
				lab.Placed(t, r, "ram", rdmaproto.Staged, isPrivate)
			})
		}
	}
}
