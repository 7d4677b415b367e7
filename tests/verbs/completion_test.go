package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// awaitRest waits for a count to stand still for a while.
func awaitRest[T comparable](t *testing.T, what string, while time.Duration, count func() T) {
	t.Helper()
	lab.Eventually(t, what+" to rest", func() bool {
		before := count()
		time.Sleep(while)
		return count() == before
	})
}

func TestVerbsCompletions(t *testing.T) {
	d := labDevice(t)
	for _, mode := range []string{"auto", "event", "poll"} {
		t.Run(mode, func(t *testing.T) {
			noLeaks(t)
			const count = 2048
			port := fabrictest.Listen(t, new(rdma.Provider), d.addr)
			options := fabrictest.Options(t)
			options.Counters = port.Dialled
			links, err := (&rdma.Provider{Completion: mode}).Links(port.Addrs(), options) // this machine has room for one poller
			lab.Check(t, err)
			port.Link = links[0]
			pair, calls := port.Connect(t), port.Dialled.CgoCalls.Load
			data := pair.Expose(t, count)
			mem, region := pair.Register(t, count, fabric.Pinned)
			var writes []fabric.Write
			for i := range count {
				writes = append(writes, fabrictest.At(region, i, data[i:][:1]))
			}
			if pair.Deliver(t, writes...); string(mem) != string(data) {
				t.Error("the memory is not what was written")
			}
			between(t, "completions", port.Dialled.Completions.Load(), 1, count/32)

			if before := calls(); mode == "poll" {
				lab.Eventually(t, "an idle queue to be polled", func() bool { return calls() > before+1000 })
			} else {
				awaitRest(t, "an idle connection", 100*time.Millisecond, calls)
			}
		})
	}
	t.Run("a guest migrates by polling", func(t *testing.T) {
		lab.Long(t)
		from := paused(t, lab.Guest{})
		byRDMA(t, move(t, d.proxies("--completion", "poll", "--registration", "chunk"), from, from.Guest.Await(t)).Report)
	})
}

func TestVerbsAnIdleDaemonUsesNoCPUAndOutlivesItsDevice(t *testing.T) {
	d := spareDevice(t)
	daemon, address := startDaemon(t, "--insecure", "--completion", "poll", "--device", d.name)
	useAndRest := func() {
		link, err := check(t, session.Config{Transport: session.RDMA, RDMA: new(rdma.Provider)}, address)
		if lab.Check(t, err); link.Transport != session.RDMA {
			t.Fatalf("the link: %+v", link)
		}
		lab.Eventually(t, "the daemon to release the device", func() bool { return daemon.Memory("VmPin") == 0 && openChannels(daemon.PID()) <= 0 })
		awaitRest(t, "the daemon", time.Second, daemon.CPU)
	}
	useAndRest()
	sh(t, "rdma link delete %s; %s", d.name, d.add())
	useAndRest()
}

func TestVerbsRingsAndThreadsSitOnTheDevicesNode(t *testing.T) {
	labDevice(t)
	lab.Long(t)
	d := newDevice("nic", 1)
	d.link = "eth0" // on node 1, whose processor is 1
	sh(t, "%s", d.setUp())
	t.Cleanup(func() { sh(t, "rdma link delete %s; ip address flush %s", d.name, d.link) })
	// Unlike a virtual link, the emulated NIC takes a while to find its carrier.
	lab.Eventually(t, "the port to be active", func() bool { return strings.Contains(sh(t, "rdma link show %s/1", d.name), "ACTIVE") })
	pair := fabrictest.Listen(t, &rdma.Provider{Addresses: []netip.Addr{d.addr}}, d.addr).Connect(t)
	if node := pair.Near.(fabric.Card).Node(); node != numa.Node(1) {
		t.Fatalf("the device is on node %d", node)
	}

	from := slow(t, guestSize)
	// The ring would otherwise follow the round trip, which in an emulated host is anything.
	to, p := from.Guest.Await(t), d.proxies("--registration", "chunk", "--max-window", "32MiB")
	p.Send = []string{"--channels", "1"}
	sender, receiver := p.Start(t, from, to)
	const lanes = 2 // one for each processor
	awaitWrites(t, sender)
	awaitTraffic(t, sender, d)
	between(t, "registrations of the ring", uint64(pinnedRings(t, sender)), 1, 1)
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/numa_maps", sender.PID()))
	lab.Check(t, err)
	var pages int
	for line := range strings.Lines(string(maps)) {
		if _, count, found := strings.Cut(line, " N1="); found && strings.Contains(line, " prefer:1 ") && !strings.Contains(line, " N0=") {
			var n int
			_, _ = fmt.Sscan(count, &n)
			pages += n
		}
	}
	between(t, "bytes held on node 1", uint64(pages*page), 8*MiB, 64*MiB)
	for _, proxy := range []*lab.Process{sender, receiver} {
		var near uint64
		tasks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", proxy.PID()))
		for _, task := range tasks {
			status, _ := os.ReadFile(task)
			near += uint64(strings.Count(string(status), "Cpus_allowed_list:\t1\n"))
		}
		between(t, "threads held on node 1", near, 3*lanes, 3*lanes) // each lane's sender, receiver and completions
	}
	from.Converge()
	lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
}
