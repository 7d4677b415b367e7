// Package bench runs the proxy beside its peers. `make bench` runs it, and
// docs/performance.md has the method.
package bench

import (
	"fmt"
	"time"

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
	// slow means that the link hides what a first run costs, so none goes uncounted.
	slow bool
}

// row compares the medians of two contenders. A limit of 0 means no target.
type row struct {
	title  string
	metric metric
	// peer may name several, with bars between them. The best counts.
	proxy, peer string
	limit       float64
	// byDifference makes limit a difference, and not a ratio.
	byDifference bool
	// bound, if set, takes the place of a peer's figure.
	bound float64
}

func ratio(title string, m metric, proxy, peer string, limit float64) row {
	return row{title: title, metric: m, proxy: proxy, peer: peer, limit: limit}
}

func difference(title string, m metric, proxy, peer string, limit float64) row {
	return row{title: title, metric: m, proxy: proxy, peer: peer, limit: limit, byDifference: true}
}

func bounded(title string, m metric, proxy string, bound float64) row {
	return row{title: title, metric: m, proxy: proxy, peer: "bound", limit: 1, bound: bound}
}

func quick(name string, g guest, link linkKind, contenders []contender, rows []row) scene {
	return scene{name, g, link, contenders, rows, false}
}

func slow(name string, g guest, link linkKind, contenders []contender, rows []row) scene {
	return scene{name, g, link, contenders, rows, true}
}

// QEMU stops the guest once what is left would take less than its downtime limit.
// So the default mostly shows how much was left, and a tight one the switchover itself.
const defaultLimit, tightLimit = 300, 30

// Only the newest QEMU can register in large chunks.
const newest, bestRDMA = "11.1", "rdma|rdma-large-chunks|rdma-pin-all"

// realGuest is a Debian system with 1 GiB, about half of which holds data.
func realGuest(work string, busy bool) guest {
	return guest{size: gib, data: 512 * mib, work: work, busy: busy}
}

func atAGigabit(name string, private bool) scene {
	g, title := realGuest("redis", false), "real guest, 1 Gbit/s, "+name
	g.private = private
	return quick("real-1000-"+name, g, shaped(1000), []contender{proxiesByQMP(2), qemuTCP(2).runOnce(), qemuZstd}, []row{
		ratio(title, totalTime, "proxy-qmp", "qemu", 0.45),
		ratio(title, totalTime, "proxy-qmp", "zstd", 1.1),
		ratio(title, allCPU, "proxy-qmp", "zstd", 0),
	})
}

// keepsTheLimit allows for the packet that QEMU holds for each channel.
func keepsTheLimit(work string, megabits int, channels ...int) scene {
	s := slow(fmt.Sprintf("limit-%s-%d", work, megabits), realGuest(work, true), shaped(megabits), nil, nil)
	for _, n := range channels {
		name, packets := fmt.Sprint("proxy-", n), float64(n*512<<10)*8/float64(megabits)/1000
		s.contenders = append(s.contenders, proxies(n).named(name))
		s.rows = append(s.rows, bounded(fmt.Sprintf("%s, %d Mbit/s, channels: %d", work, megabits, n), downtime, name, 1.2*defaultLimit+packets))
	}
	return s
}

// switchover shows what the proxies add to the downtime when QEMU has little left.
func switchover(name string, size int, link linkKind) scene {
	title := fmt.Sprintf("busy, %d MiB, limit %d ms", size/mib, tightLimit)
	g := guest{size: size, data: size, prealloc: true, load: testguest.Load{Hot: 16 * mib, Rate: 64 * mib}, downtimeLimit: tightLimit}
	if link.roundTrip > 0 {
		title = fmt.Sprintf("quiet, %d ms round trip", link.roundTrip.Milliseconds())
		g.data, g.load = size/2, testguest.Load{Hot: mib, Rate: 2 * mib}
	}
	allowed := 20 + 2*float64(link.roundTrip.Milliseconds())
	return quick(name, g, link, []contender{proxies(2), proxiesByQMP(2), qemuTCP(2)}, []row{
		difference(title, downtime, "proxy", "qemu", allowed),
		difference(title+", --qmp", downtime, "proxy-qmp", "qemu", allowed),
	})
}

// private compares two destinations for one source, so that nothing else differs.
func private(name, title string, prealloc bool) scene {
	return quick(name, guest{size: 2 * gib, data: 2 * gib, private: true, prealloc: prealloc}, loopback,
		[]contender{proxies(2), proxies(2).withSharedDestination(), qemuTCP(2).runOnce()}, []row{
			ratio(title, totalTime, "proxy", "proxy-shared", 1),
			ratio(title, totalTime, "proxy", "qemu", 0),
			ratio(title, destinationQEMU, "proxy", "qemu", 0.15),
		})
}

func faults(name, title string, link linkKind) scene {
	return quick(name, guest{size: 512 * mib, data: 512 * mib, private: true}, link,
		[]contender{proxies(1).inPostcopy(), qemuTCP(1).inPostcopy(), proxies(1).inPostcopyWithPreempt(), qemuTCP(1).inPostcopyWithPreempt()}, []row{
			ratio(title, faultTime, "proxy", "qemu", 0),
			ratio(title+", preempt", faultTime, "proxy-preempt", "qemu-preempt", 0),
		})
}

var scenes = []scene{
	atAGigabit("shared", false),
	atAGigabit("private", true),
	slow("drain", guest{size: gib, work: "redis", copies: 6}, shaped(1000), []contender{evacuate, virshLoop}, []row{
		ratio("six real guests under libvirt, 1 Gbit/s", totalTime, "evacuate", "virsh-loop", 0.5),
	}),
	quick("real-2500", realGuest("redis", false), shaped(2500),
		[]contender{proxiesByQMP(2), proxies(8, "--delta-memory", "0").named("proxy-8"), qemuZstd}, []row{
			ratio("real guest, 2.5 Gbit/s", totalTime, "proxy-qmp", "zstd", 0.8),
			bounded("the same, 8 channels, no digests", ownMemory, "proxy-8", 128),
		}),
	quick("real-loopback", realGuest("redis", false), loopback,
		[]contender{proxies(2), plainProxies}, []row{
			ratio("real guest, loopback", totalTime, "proxy", "proxy-off", 1.05),
		}),
	slow("busy-redis", realGuest("redis", true), shaped(200),
		[]contender{proxies(2), qemuZstd, qemuTCP(2).runOnce(), qemuXBZRLE.runOnce()}, []row{
			ratio("busy Redis, 200 Mbit/s", totalTime, "proxy", "qemu|zstd|xbzrle", 1),
			ratio("busy Redis, 200 Mbit/s", totalTime, "proxy", "qemu", 0.25),
		}),
	slow("busy-scatter", realGuest("scatter", true), shaped(200),
		[]contender{proxies(2), qemuZstd.runOnce(), qemuXBZRLE.runOnce()}, []row{
			ratio("small changes to noise, 200 Mbit/s", totalTime, "proxy", "zstd|xbzrle", 0.7),
		}),
	keepsTheLimit("redis", 100, 1, 2, 8),
	keepsTheLimit("redis", 200, 1, 2, 8),
	keepsTheLimit("redis", 1000, 1, 2, 8),
	keepsTheLimit("churn", 200, 2),
	quick("rdma-shared", guest{size: 128 * mib, data: 128 * mib, qemu: newest}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, qemuRDMAInLargeChunks, qemuRDMAPinAll}, []row{
			ratio("RDMA, 128 MiB", totalTime, "proxy", "rdma", 0.8),
			ratio("RDMA, 128 MiB", totalTime, "proxy", bestRDMA, 1),
		}),
	quick("rdma-private", guest{size: 128 * mib, data: 128 * mib, qemu: newest, private: true}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, encryptingProxies.runOnce()}, []row{
			ratio("RDMA, 128 MiB private", totalTime, "proxy", "rdma", 1.25),
			ratio("RDMA, 128 MiB private, encrypted", totalTime, "encrypted", "proxy", 0),
		}),
	slow("rdma-shaped", guest{size: 32 * mib, data: 32 * mib, qemu: newest, text: true}, linkKind{rdma: true, megabits: 25},
		[]contender{proxiesOverRDMA, qemuRDMAPinAll.runOnce()}, []row{
			ratio("RDMA, 32 MiB of text, 25 Mbit/s", totalTime, "proxy", "rdma-pin-all", 0.5),
		}),
	slow("rdma-far", guest{size: 64 * mib, data: 64 * mib, qemu: newest}, linkKind{rdma: true, roundTrip: 10 * time.Millisecond},
		[]contender{proxiesOverRDMA, qemuRDMAPinAll}, []row{
			ratio("RDMA, 64 MiB, 10 ms round trip", totalTime, "proxy", "rdma-pin-all", 1),
		}),
	slow("rdma-sparse", guest{size: 256 * mib, data: 32 * mib, qemu: newest}, rdmaLink,
		[]contender{proxiesOverRDMA.runOnce(), qemuRDMAPinAll.runOnce()}, []row{
			ratio("RDMA, sparse", pinned, "proxy", "rdma-pin-all", 0.25),
		}),
	quick("multifd", guest{size: gib, data: gib, prealloc: true}, loopback,
		[]contender{proxies(2), plainProxies, qemuTCP(2)}, []row{
			ratio("1 GiB, multifd", totalTime, "proxy", "proxy-off", 1.05),
			ratio("1 GiB, multifd", totalTime, "proxy", "qemu", 0),
			ratio("1 GiB, multifd", destinationQEMU, "proxy", "qemu", 0.15),
		}),
	quick("one-channel", guest{size: gib, data: gib, prealloc: true}, loopback,
		[]contender{proxies(1), qemuTCP(1)}, []row{
			ratio("1 GiB, one channel", totalTime, "proxy", "qemu", 0),
		}),
	quick("tls", guest{size: gib, data: gib, prealloc: true}, loopback,
		[]contender{proxiesWithTLS(2), qemuWithTLS(2)}, []row{
			ratio("1 GiB, TLS", totalTime, "proxy", "qemu-tls", 0),
		}),
	quick("shaped", guest{size: gib, data: gib, prealloc: true}, shaped(2500),
		[]contender{proxies(2), qemuTCP(2)}, []row{
			ratio("1 GiB, 2.5 Gbit/s", totalTime, "proxy", "qemu", 1.05),
		}),
	switchover("switchover-loopback", 512*mib, loopback),
	switchover("switchover-10ms", 32*mib, linkKind{megabits: 500, roundTrip: 10 * time.Millisecond}),
	switchover("switchover-50ms", 32*mib, linkKind{megabits: 500, roundTrip: 50 * time.Millisecond}),
	quick("mostly-zero", guest{size: 8 * gib, data: 256 * mib}, loopback,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			ratio("8 GiB, mostly zero", totalTime, "proxy", "qemu", 1.1),
			ratio("8 GiB, mostly zero", resident, "proxy", "qemu", 1),
		}),
	private("private-prealloc", "2 GiB private, multifd", true),
	private("private-plain", "2 GiB private, multifd, no prealloc", false),
	// QEMU 10.0 does not allow multifd beside postcopy.
	quick("private-postcopy-on", guest{size: gib, data: gib, private: true}, loopback,
		[]contender{proxies(1).withPostcopyOn(), qemuTCP(1).withPostcopyOn()}, []row{
			ratio("1 GiB private, postcopy on", destinationQEMU, "proxy", "qemu", 0.15),
			ratio("1 GiB private, postcopy on", totalTime, "proxy", "qemu", 0),
		}),
	quick("stripes-tls", guest{size: gib, data: gib, private: true, prealloc: true}, loopback,
		[]contender{proxiesWithTLS(1), qemuWithTLS(1)}, []row{
			ratio("1 GiB private, one channel, TLS", totalTime, "proxy", "qemu-tls", 0.6),
		}),
	quick("stripes-capped", guest{size: 512 * mib, data: 512 * mib, private: true, prealloc: true}, cappedLink,
		[]contender{proxies(1), qemuTCP(1).runOnce(), qemuTCP(8).named("qemu-multifd")}, []row{
			ratio("512 MiB private, one channel, 1 Gbit/s a connection", totalTime, "proxy", "qemu", 0.4),
			ratio("512 MiB private, one channel, 1 Gbit/s a connection", totalTime, "proxy", "qemu-multifd", 0),
		}),
	quick("first-pass", guest{size: 512 * mib, data: 512 * mib, readsOnArrival: true}, loopback,
		[]contender{proxies(2), qemuTCP(2)}, []row{
			ratio("512 MiB, no prealloc", firstPass, "proxy", "qemu", 1.5),
		}),
	faults("faults-loopback", "postcopy", loopback),
	faults("faults-shaped", "postcopy, 2.5 Gbit/s", shaped(2500)),
}
