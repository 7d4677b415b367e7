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
	// busy is how many other processes keep a CPU busy meanwhile.
	busy int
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
	// worst takes the proxy's worst run, and not its median.
	worst bool
	// slack is allowed on top of the limit, in the metric's unit.
	slack float64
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
	return scene{name: name, guest: g, link: link, contenders: contenders, rows: rows}
}

func slow(name string, g guest, link linkKind, contenders []contender, rows []row) scene {
	return scene{name: name, guest: g, link: link, contenders: contenders, rows: rows, slow: true}
}

// QEMU stops the guest once what is left would take less than its downtime limit.
// So the default mostly shows how much was left, and a tight one the switchover itself.
const defaultLimit, tightLimit = 300, 30

// proxmoxLimit is its default.
const proxmoxLimit = 100

// On an emulated machine, the devices alone take longer than the default.
const emulatedLimit = 2000

// Only the newest QEMU can register in large chunks.
const newest, bestRDMA = "11.1", "rdma|rdma-large-chunks|rdma-pin-all"

// realGuest is a Debian system with 1 GiB, about half of which holds data.
func realGuest(work string, busy bool) guest {
	return guest{size: gib, data: 512 * mib, work: work, busy: busy}
}

// paused holds the proxy's worst run against the better of QEMU's two ways, both in the clear.
func paused(megabits, busy int, limit float64) scene {
	name, title := fmt.Sprint("real-", megabits), fmt.Sprintf("paused real guest, %g Gbit/s, worst run", float64(megabits)/1000)
	if busy > 0 {
		name, title = name+"-busy", fmt.Sprintf("%s, beside %d busy processes", title, busy)
	}
	plain := qemuTCP(2)
	plain.once = megabits <= 1000 // the link alone sets its time
	s := quick(name, realGuest("redis", false), shaped(megabits), []contender{encryptedByQMP(2), plain, qemuZstd},
		[]row{{title: title, metric: totalTime, proxy: "encrypted-qmp", peer: "qemu|zstd", limit: limit, worst: true}})
	s.busy = busy
	return s
}

// random is where the CPUs are the limit, and nothing can be saved.
func random(name, title string, channels int) scene {
	return quick(name, guest{size: 2 * gib, data: 2 * gib, private: true, prealloc: true}, loopback,
		[]contender{encrypted(channels), proxies(channels), qemuWithTLS(channels), qemuTCP(channels).runOnce()}, []row{
			ratio(title, totalTime, "encrypted", "qemu-tls", 0.5),
			ratio(title, totalTime, "encrypted", "proxy", 1.15),
			ratio(title+", in the clear", totalTime, "proxy", "qemu", 0),
		})
}

// unsteady is a link that changes all the time, or once.
func unsteady(name, title string, g guest, link linkKind) scene {
	return slow(name, g, link, []contender{encrypted(2), qemuTCP(2)},
		[]row{{title: title, metric: totalTime, proxy: "encrypted", peer: "qemu", limit: 1.25, slack: 0.3}})
}

// distant is a link whose round trip holds more pages than the rings do, once those are shrunk.
func distant(name, title string, g guest, proxy, peer contender) scene {
	return quick(name, g, linkKind{megabits: 500, roundTrip: 60 * time.Millisecond}, []contender{proxy, peer},
		[]row{{title: title + ", 500 Mbit/s, a round trip of 60 ms", metric: totalTime, proxy: proxy.name, peer: peer.name, limit: 1.25, slack: 0.3}})
}

// keepsTheLimit allows for the packet that QEMU holds for each channel.
func keepsTheLimit(work string, megabits int, channels ...int) scene {
	s := slow(fmt.Sprintf("limit-%s-%d", work, megabits), realGuest(work, true), shaped(megabits), nil, nil)
	for _, n := range channels {
		name, packets := fmt.Sprint("proxy-", n), float64(n*512<<10)*8/float64(megabits)/1000
		s.contenders = append(s.contenders, encrypted(n).named(name))
		s.rows = append(s.rows, bounded(fmt.Sprintf("%s, %d Mbit/s, channels: %d", work, megabits, n), downtime, name, 1.2*defaultLimit+packets))
	}
	return s
}

// mostChannels has as many as the proxy takes, on a host whose CPUs are all taken.
func mostChannels() scene {
	const most, title = 32, "busy, loopback, 32 channels, beside 2 busy processes"
	s := slow("most-channels", guest{size: 256 * mib, data: 256 * mib, load: testguest.Load{Hot: 16 * mib, Rate: 64 * mib}}, loopback,
		[]contender{encrypted(most), qemuTCP(most)},
		[]row{bounded(title, downtime, "encrypted", 1.2*defaultLimit), ratio(title, downtime, "encrypted", "qemu", 0)})
	s.busy = 2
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
	return quick(name, g, link, []contender{encrypted(2), encryptedByQMP(2), qemuTCP(2)}, []row{
		difference(title, downtime, "encrypted", "qemu", allowed),
		difference(title+", --qmp", downtime, "encrypted-qmp", "qemu", allowed),
	})
}

func diskCopy(name, title string, size int, link linkKind) scene {
	return slow(name, guest{disk: size}, link, []contender{disksByDaemons, disksWithTLS}, []row{ratio(title, totalTime, "encrypted", "qemu-tls", 1)})
}

func faults(name, title string, link linkKind) scene {
	return quick(name, guest{size: 512 * mib, data: 512 * mib, private: true}, link,
		[]contender{proxies(1).inPostcopy(), qemuTCP(1).inPostcopy(), proxies(1).inPostcopyWithPreempt(), qemuTCP(1).inPostcopyWithPreempt()}, []row{
			ratio(title, faultTime, "proxy", "qemu", 0),
			ratio(title+", preempt", faultTime, "proxy-preempt", "qemu-preempt", 0),
		})
}

var scenes = []scene{
	random("random-multifd", "2 GiB private, random, loopback, multifd", 2),
	random("random-one", "2 GiB private, random, loopback, one channel", 1),
	quick("real-10000", realGuest("redis", false), shaped(10_000), []contender{encrypted(1), qemuWithTLS(1), qemuTCP(1)}, []row{
		ratio("real guest, 10 Gbit/s, one channel", totalTime, "encrypted", "qemu-tls", 0.5),
		ratio("real guest, 10 Gbit/s, one channel", totalTime, "encrypted", "qemu", 0),
	}),
	quick("proxmox-real", realGuest("redis", false), shaped(1000), []contender{encrypted(1).asProxmox(), throughSSH.asProxmox()}, []row{
		ratio("as Proxmox: paused real guest, 1 Gbit/s", totalTime, "encrypted", "ssh", 0.5),
	}),
	quick("proxmox-random", guest{size: 2 * gib, data: 2 * gib, private: true, prealloc: true}, loopback,
		[]contender{encrypted(1).asProxmox(), throughSSH.asProxmox(), encryptedFromTCP.asProxmox()}, []row{
			ratio("as Proxmox: 2 GiB private, random, loopback", totalTime, "encrypted", "ssh", 0.6),
			ratio("as Proxmox: 2 GiB private, random, loopback, from TCP", totalTime, "encrypted-tcp", "ssh", 0),
		}),
	quick("proxmox-downtime", guest{size: 128 * mib, data: 64 * mib, private: true, load: testguest.Load{Hot: mib, Rate: 8 * mib}, downtimeLimit: proxmoxLimit, held: true},
		linkKind{megabits: 1000, roundTrip: 500 * time.Microsecond}, []contender{encrypted(1).asProxmox(), throughSSH.asProxmox()}, []row{
			difference("as Proxmox: busy, 1 Gbit/s, 0.5 ms round trip", downtime, "encrypted", "ssh", 20),
		}),
	paused(1000, 0, 1.1),
	paused(2500, 0, 1),
	paused(5000, 0, 1),
	paused(1000, 2, 1.1),
	unsteady("jitter", "200 Mbit/s, a round trip of 10 to 70 ms",
		guest{size: 64 * mib, data: 48 * mib, load: testguest.Load{Hot: 4 * mib, Rate: 4 * mib}},
		linkKind{megabits: 200, roundTrip: 10 * time.Millisecond, jitter: 60 * time.Millisecond}),
	unsteady("dip", "1 Gbit/s, which dips to 8 Mbit/s in the second pass",
		guest{size: 64 * mib, data: 64 * mib, load: testguest.Load{Hot: 24 * mib, Rate: 64 * mib}},
		linkKind{megabits: 1000, dips: true}),
	distant("distant-real", "paused real guest", realGuest("redis", false), encryptedByQMP(2), qemuZstd),
	distant("distant-zero", "8 GiB, mostly zero", guest{size: 8 * gib, data: 64 * mib}, encrypted(2), qemuTCP(2)),
	distant("distant-text", "1 GiB of text, running", guest{size: gib, data: gib, text: true, load: testguest.Load{Hot: 4 * mib, Rate: 4 * mib}}, encrypted(2), qemuZstd),
	slow("drain", guest{size: gib, work: "redis", copies: 6}, shaped(1000), []contender{evacuate, virshLoop}, []row{
		ratio("six real guests under libvirt, 1 Gbit/s", totalTime, "evacuate", "virsh-loop", 0.5),
	}),
	diskCopy("disk-1000", "a disk of noise, 512 MiB, 1 Gbit/s", 512*mib, shaped(1000)),
	diskCopy("disk-loopback", "a disk of noise, 2 GiB, no limit on the link", 2*gib, loopback),
	quick("memory", realGuest("redis", false), shaped(2500), []contender{encrypted(8, "--delta-memory", "0")}, []row{
		bounded("real guest, 2.5 Gbit/s, 8 channels, no digests", ownMemory, "encrypted", 128),
	}),
	quick("real-loopback", realGuest("redis", false), loopback,
		[]contender{proxies(2), plainProxies}, []row{
			ratio("real guest, loopback", totalTime, "proxy", "proxy-off", 1.05),
		}),
	slow("busy-redis", realGuest("redis", true), shaped(200),
		[]contender{encrypted(2), qemuZstd, qemuTCP(2).runOnce(), qemuXBZRLE.runOnce()}, []row{
			ratio("busy Redis, 200 Mbit/s", totalTime, "encrypted", "qemu|zstd|xbzrle", 1),
			ratio("busy Redis, 200 Mbit/s", totalTime, "encrypted", "qemu", 0.25),
		}),
	slow("busy-scatter", realGuest("scatter", true), shaped(200),
		[]contender{encrypted(2), qemuZstd.runOnce(), qemuXBZRLE.runOnce()}, []row{
			ratio("small changes to noise, 200 Mbit/s", totalTime, "encrypted", "zstd|xbzrle", 0.7),
		}),
	keepsTheLimit("redis", 100, 1, 8),
	keepsTheLimit("redis", 1000, 1, 2, 8, 32),
	keepsTheLimit("churn", 200, 2),
	mostChannels(),
	quick("rdma-shared", guest{size: 128 * mib, data: 128 * mib, qemu: newest}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, qemuRDMAInLargeChunks, qemuRDMAPinAll}, []row{
			ratio("RDMA, 128 MiB", totalTime, "proxy", "rdma", 0.8),
			ratio("RDMA, 128 MiB", totalTime, "proxy", bestRDMA, 1),
		}),
	quick("rdma-private", guest{size: 128 * mib, data: 128 * mib, qemu: newest, private: true}, rdmaLink,
		[]contender{proxiesOverRDMA, qemuRDMA, encryptingProxies}, []row{
			ratio("RDMA, 128 MiB private", totalTime, "proxy", "rdma", 1.25),
			ratio("RDMA, 128 MiB private, encrypted", totalTime, "encrypted", "proxy", 0),
			ratio("RDMA, 128 MiB private, encrypted, less the time for AES", timeLessCipher, "encrypted", "proxy", 0),
		}),
	quick("rdma-one-cpu", guest{size: 24 * mib, data: 24 * mib, text: true, load: testguest.Load{Hot: 64 << 10, Rate: 2 * mib}}, linkKind{rdma: true, cpus: 1},
		[]contender{proxiesOverRDMA, plainProxiesOverRDMA}, []row{
			ratio("RDMA, a small guest on one CPU", totalTime, "proxy", "proxy-off", 1.25),
		}),
	slow("rdma-limit", guest{size: 32 * mib, data: 32 * mib, load: testguest.Load{Hot: mib, Rate: mib}, downtimeLimit: emulatedLimit}, rdmaLink,
		[]contender{proxiesOverRDMA.withChannels(1), proxiesOverRDMA.withChannels(32)}, []row{
			bounded("RDMA, channels: 1", downtime, "proxy-1", 1.2*emulatedLimit),
			bounded("RDMA, channels: 32", downtime, "proxy-32", 1.2*emulatedLimit),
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
	quick("private-plain", guest{size: 2 * gib, data: 2 * gib, private: true}, loopback,
		[]contender{proxies(2), qemuTCP(2).runOnce()}, []row{
			ratio("2 GiB private, multifd, no prealloc", totalTime, "proxy", "qemu", 0),
			ratio("2 GiB private, multifd, no prealloc", destinationQEMU, "proxy", "qemu", 0.15),
		}),
	// QEMU 10.0 does not allow multifd beside postcopy.
	quick("private-postcopy-on", guest{size: gib, data: gib, private: true}, loopback,
		[]contender{proxies(1).withPostcopyOn(), qemuTCP(1).withPostcopyOn()}, []row{
			ratio("1 GiB private, postcopy on", destinationQEMU, "proxy", "qemu", 0.15),
			ratio("1 GiB private, postcopy on", totalTime, "proxy", "qemu", 0),
		}),
	quick("capped-connections", guest{size: 512 * mib, data: 512 * mib, private: true, prealloc: true}, cappedLink,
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
