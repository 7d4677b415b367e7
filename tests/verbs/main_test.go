// Package verbs_test runs the RDMA engine on real verbs.
//
// The tests named TestVerbs… need a device, whose address is $RDMA_ADDR. Those named
// TestOn… boot a virtual machine that has one, and run the former inside it.
package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const (
	MiB  = lab.MiB
	page = 4096
)

func TestMain(m *testing.M) { lab.Main(m) }

// device is an RDMA device and its network interface.
type device struct {
	name, link string
	addr       netip.Addr
}

// anyDevice returns the device at $RDMA_ADDR, which may be somebody's real NIC.
func anyDevice(t *testing.T) device {
	t.Helper()
	if os.Getenv("RDMA_ADDR") == "" {
		t.Skip("needs an RDMA device: a TestOn… test runs it in a virtual machine")
	}
	addr, err := netip.ParseAddr(os.Getenv("RDMA_ADDR"))
	lab.Check(t, err)
	devices, err := new(rdma.Provider).List()
	lab.Check(t, err)
	for _, d := range devices {
		for _, own := range d.Addresses {
			if own.Addr() == addr {
				return device{name: d.Name, addr: addr}
			}
		}
	}
	t.Fatalf("no RDMA device has the address %v: %+v", addr, devices)
	return device{}
}

// labDevice is anyDevice for a test that changes devices, links or mounts, or that
// counts on being alone with them.
func labDevice(t *testing.T) device {
	t.Helper()
	d := anyDevice(t)
	if os.Getenv("RDMA_VM") == "" {
		t.Skip("runs only in the lab's virtual machine")
	}
	return d
}

func isSoftRoCE() bool { return os.Getenv("RDMA_VM") == "rxe" }

func (d device) hasODP(t *testing.T) bool {
	limits, err := new(rdma.Provider).Attributes(d.name)
	lab.Check(t, err)
	return limits.OnDemand
}

// counter reads one of Soft-RoCE's own counters.
func (d device) counter(t *testing.T, name string) uint64 {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/1/hw_counters/%s", d.name, name))
	lab.Check(t, err)
	value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	lab.Check(t, err)
	return value
}

// meter returns a function that gives the most that the device can have received
// since. Every kernel counts packets, and none carries more than a page.
func (d device) meter(t *testing.T) func() uint64 {
	before := d.counter(t, "rcvd_pkts")
	return func() uint64 { return (d.counter(t, "rcvd_pkts") - before) * page }
}

func sh(t *testing.T, format string, args ...any) string {
	t.Helper()
	return lab.Run(t, "sh", "-ec", fmt.Sprintf(format, args...))
}

// noLeaks fails the test unless it gives back its goroutines, event channels and
// pinned memory.
func noLeaks(t *testing.T) {
	goroutines := goleak.IgnoreCurrent()
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		lab.Eventually(t, "the goroutines to end", func() bool { return goleak.Find(goroutines) == nil })
		if channels, pinned := openChannels(os.Getpid()), memlock.Pinned(); channels > 0 || pinned > 0 {
			t.Errorf("%d event channels are left open, and %d bytes pinned", channels, pinned)
		}
	})
}

// openChannels counts a process's rdma_cm and completion channels, which are the
// same kind of file as the one for events that each open device keeps.
func openChannels(pid int) (count int) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		switch target, _ := os.Readlink(dir + entry.Name()); {
		case strings.Contains(target, "rdma_cm"), strings.Contains(target, "infinibandevent"):
			count++
		case strings.Contains(target, "uverbs"):
			count--
		}
	}
	return count
}
