// Package bench runs the proxy beside its peers. `make bench` runs it, and
// docs/performance.md has the method.
package bench

import (
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const (
	mib = lab.MiB
	gib = 1 << 30
)

// scene is one guest on one link, and the ways to migrate it that are compared.
type scene struct {
	name       string
	guest      guest
	link       linkKind
	contenders []contender
	rows       []row
}

// row compares the medians of two contenders. A limit of 0 means no target.
type row struct {
	title       string
	metric      metric
	proxy, peer string
	limit       float64
	// byDifference makes limit a difference, and not a ratio.
	byDifference bool
}

// QEMU stops the guest once what is left would take less than its downtime limit.
// So the default mostly shows how much was left, and a tight one the switchover itself.
const defaultLimit, tightLimit = 300, 30

func busy(size, limit int) scene {
	title := fmt.Sprintf("busy, %d MiB, limit %d ms", size/mib, limit)
	s := scene{fmt.Sprintf("busy-%dM-%dms", size/mib, limit),
		guest{size: size, data: size, prealloc: true, load: testguest.Load{Hot: 16 * mib, Rate: 64 * mib}, downtimeLimit: limit},
		loopback, []contender{proxies(2), qemuTCP(2)}, []row{{title, downtime, "proxy", "qemu", 20, true}}}
	if limit == tightLimit {
		s.contenders = append(s.contenders, proxiesByQMP)
		s.rows = append(s.rows, row{title + ", --qmp", downtime, "proxy-qmp", "qemu", 20, true})
	}
	return s
}

// private compares two destinations for one source, so that nothing else differs.
func private(name, title string, prealloc bool) scene {
	return scene{name, guest{size: 2 * gib, data: 2 * gib, private: true, prealloc: prealloc}, loopback,
		[]contender{proxies(2), proxies(2).withSharedDestination(), qemuTCP(2)}, []row{
			{title, totalTime, "proxy", "proxy-shared", 1, false},
			{title, totalTime, "proxy", "qemu", 0, false},
			{title, destinationQEMU, "proxy", "qemu", 0.15, false},
		}}
}

func faults(name, title string, link linkKind) scene {
	return scene{name, guest{size: 512 * mib, data: 512 * mib, private: true}, link,
		[]contender{proxies(1).inPostcopy(), qemuTCP(1).inPostcopy(), proxies(1).inPostcopyWithPreempt(), qemuTCP(1).inPostcopyWithPreempt()}, []row{
			{title, faultTime, "proxy", "qemu", 0, false},
			{title + ", preempt", faultTime, "proxy-preempt", "qemu-preempt", 0, false},
		}}
}

var scenes = []scene{
	{"rdma-full", guest{size: 256 * mib, data: 256 * mib, prealloc: true}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, qemuRDMAPinAll}, []row{
			{"RDMA, 256 MiB", totalTime, "proxy", "rdma", 0.9, false},
			{"RDMA, 256 MiB", totalTime, "proxy", "rdma-pin-all", 1, false},
		}},
	{"rdma-no-prealloc", guest{size: 256 * mib, data: 256 * mib}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, qemuRDMAPinAll}, []row{
			{"RDMA, 256 MiB, no prealloc", totalTime, "proxy", "rdma", 0.9, false},
			{"RDMA, 256 MiB, no prealloc", totalTime, "proxy", "rdma-pin-all", 1, false},
		}},
	{"rdma-sparse", guest{size: 256 * mib, data: 32 * mib}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMAPinAll}, []row{
			{"RDMA, sparse", pinned, "proxy", "rdma-pin-all", 0.25, false},
		}},
	{"multifd", guest{size: 2 * gib, data: 2 * gib, prealloc: true}, loopback,
		[]contender{proxies(2), relays(2), qemuTCP(2)}, []row{
			{"2 GiB, multifd", totalTime, "proxy", "socat", 0.75, false},
			{"2 GiB, multifd", totalTime, "proxy", "qemu", 0, false},
			{"2 GiB, multifd", destinationQEMU, "proxy", "qemu", 0.15, false},
		}},
	{"one-channel", guest{size: 2 * gib, data: 2 * gib, prealloc: true}, loopback,
		[]contender{proxies(1), relays(1), qemuTCP(1)}, []row{
			{"2 GiB, one channel", totalTime, "proxy", "socat", 0.9, false},
			{"2 GiB, one channel", totalTime, "proxy", "qemu", 0, false},
		}},
	{"no-prealloc", guest{size: 2 * gib, data: 2 * gib}, loopback,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			{"2 GiB, no prealloc", totalTime, "proxy", "qemu", 0, false},
		}},
	{"tls", guest{size: 2 * gib, data: 2 * gib, prealloc: true}, loopback,
		[]contender{proxiesWithTLS(2), qemuWithTLS(2)}, []row{
			{"2 GiB, TLS", totalTime, "proxy", "qemu-tls", 0, false},
		}},
	{"shaped", guest{size: gib, data: gib, prealloc: true}, shapedLink,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			{"1 GiB, 2.5 Gbit/s", totalTime, "proxy", "qemu", 1.05, false},
		}},
	{"discard", guest{size: 2 * gib, data: 2 * gib, prealloc: true}, loopback,
		[]contender{proxyThatDiscards, bareSink}, []row{
			{"2 GiB, discarded", totalTime, "proxy", "sink", 1 / 0.9, false},
		}},
	busy(512*mib, tightLimit),
	busy(5*gib, tightLimit),
	busy(512*mib, defaultLimit),
	busy(5*gib, defaultLimit),
	{"mostly-zero", guest{size: 8 * gib, data: 256 * mib}, loopback,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			{"8 GiB, mostly zero", totalTime, "proxy", "qemu", 1.1, false},
			{"8 GiB, mostly zero", resident, "proxy", "qemu", 1, false},
		}},
	private("private-prealloc", "2 GiB private, multifd", true),
	private("private-plain", "2 GiB private, multifd, no prealloc", false),
	// QEMU 10.0 does not allow multifd beside postcopy.
	{"private-postcopy-on", guest{size: gib, data: gib, private: true}, loopback,
		[]contender{proxies(1).withPostcopyOn(), qemuTCP(1).withPostcopyOn()}, []row{
			{"1 GiB private, postcopy on", destinationQEMU, "proxy", "qemu", 0.15, false},
			{"1 GiB private, postcopy on", totalTime, "proxy", "qemu", 0, false},
		}},
	{"stripes-tls", guest{size: gib, data: gib, private: true, prealloc: true}, loopback,
		[]contender{proxiesWithTLS(1), qemuWithTLS(1)}, []row{
			{"1 GiB private, one channel, TLS", totalTime, "proxy", "qemu-tls", 0.6, false},
		}},
	{"stripes-capped", guest{size: 512 * mib, data: 512 * mib, private: true, prealloc: true}, cappedLink,
		[]contender{proxies(1), qemuTCP(1), qemuTCP(8).named("qemu-multifd")}, []row{
			{"512 MiB private, one channel, 1 Gbit/s a connection", totalTime, "proxy", "qemu", 0.4, false},
			{"512 MiB private, one channel, 1 Gbit/s a connection", totalTime, "proxy", "qemu-multifd", 0, false},
		}},
	{"first-pass", guest{size: 512 * mib, data: 512 * mib, readsOnArrival: true}, loopback,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			{"512 MiB, no prealloc", firstPass, "proxy", "qemu", 1.5, false},
		}},
	faults("faults-loopback", "postcopy", loopback),
	faults("faults-shaped", "postcopy, 2.5 Gbit/s", shapedLink),
}
