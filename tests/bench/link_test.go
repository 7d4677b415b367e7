package bench

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// linkKind describes a link. The zero value is loopback.
type linkKind struct {
	megabits  int // a second, each way
	roundTrip time.Duration
	// jitter is the most by which the round trip is longer. That is drawn anew every 50 ms.
	jitter time.Duration
	// dips means that the link has only 8 Mbit/s for the first two seconds of the second pass.
	dips bool
	// capsConnections gives each connection 1 Gbit/s.
	capsConnections bool
	rdma            bool
	// cpus is how many the machine with Soft-RoCE has, if not two.
	cpus int
}

var (
	loopback   = linkKind{}
	rdmaLink   = linkKind{rdma: true}
	cappedLink = linkKind{capsConnections: true}
)

func shaped(megabits int) linkKind { return linkKind{megabits: megabits} }

// link joins two hosts. source and destination are commands that run a program there.
type link struct {
	source, destination []string
	host                string // the destination's address
}

func (kind linkKind) open(t testing.TB) link {
	switch kind {
	case loopback:
		return link{host: "127.0.0.1"}
	case rdmaLink:
		return link{host: os.Getenv("RDMA_ADDR")}
	case cappedLink:
		return capped(t)
	}
	if kind.rdma {
		return kind.openRDMA(t)
	}
	l := newNamespaces(t, kind)
	kind.shape(t, l.source)
	kind.shape(t, l.destination)
	return l
}

// shape limits what one side sends.
func (kind linkKind) shape(t testing.TB, side []string) {
	burst := max(128<<10, kind.megabits*400) // 3 ms, and two of the kernel's large packets at least
	runOn(t, side, "tc qdisc replace dev eth0 root tbf rate %dmbit burst %d latency 20ms", kind.megabits, burst)
}

// oneWay returns for how long a packet that leaves now is on its way.
func (kind linkKind) oneWay() time.Duration {
	var draw rand.PCG
	draw.Seed(1, uint64(time.Now().UnixMilli()/50))
	return (kind.roundTrip + time.Duration(draw.Uint64()%uint64(kind.jitter+1))) / 2
}

// dip starts a migration and takes it through the link's dip. It returns when that began.
func (t *trial) dip(kind linkKind, start func()) time.Time {
	// The cap keeps QEMU from stopping the guest at the end of the first pass.
	t.from.Set(lab.Args{"max-bandwidth": 32 * mib})
	start()
	lab.Eventually(t, "the second pass", func() bool { return t.from.Migration().RAM.Pass >= 2 })
	shaped(8).shape(t, t.link.source)
	began := time.Now()
	t.from.Set(lab.Args{"max-bandwidth": 0})
	time.Sleep(2 * time.Second)
	kind.shape(t, t.link.source)
	return began
}

// openRDMA gives each side a Soft-RoCE device. The lab's kernel has netem, which keeps what waits.
func (kind linkKind) openRDMA(t testing.TB) link {
	l := newNamespaces(t, linkKind{})
	for i, side := range [][]string{l.source, l.destination} {
		runOn(t, side, "ip link set eth0 mtu 9000")
		runOn(t, side, "tc qdisc add dev eth0 root netem limit 100000 delay %dus rate %dmbit", kind.roundTrip.Microseconds()/2, kind.megabits)
		runOn(t, side, "rdma link add side%d type rxe netdev eth0", i)
	}
	return l
}

// capped lets each connection send 1 Gbit/s to the destination, as clouds do. Not every
// kernel has fq, so the source gets few ports to connect from, and each has its own class.
func capped(t testing.TB) link {
	const firstPort, ports = 40000, 64
	l := newNamespaces(t, linkKind{})
	script := fmt.Sprintf("echo %d %d >/proc/sys/net/ipv4/ip_local_port_range", firstPort, firstPort+ports-1)
	lab.Run(t, append(slices.Clone(l.source), "sh", "-c", script)...)
	runOn(t, l.source, "tc qdisc add dev eth0 root handle 1: htb")
	for i := range ports {
		runOn(t, l.source, "tc class add dev eth0 parent 1: classid 1:%x htb rate 1gbit burst 1mb cburst 1mb quantum 65536", i+1)
		runOn(t, l.source, "tc filter add dev eth0 parent 1: protocol ip prio 1 u32 match ip sport %d 0xffff flowid 1:%x", firstPort+i, i+1)
	}
	return l
}

// newNamespaces joins two new network namespaces, in each of which the link is eth0.
func newNamespaces(t testing.TB, kind linkKind) link {
	lab.NeedRoot(t)
	var names [2]string
	for i := range names {
		names[i] = fmt.Sprintf("qrdma-bench-%d-%d", os.Getpid(), i)
		runOn(t, nil, "ip netns add %s", names[i])
		t.Cleanup(func() { runOn(t, nil, "ip netns delete %s", names[i]) })
	}
	if kind.roundTrip > 0 {
		joinWithDelay(t, names, kind.oneWay)
	} else {
		runOn(t, nil, "ip link add eth0 netns %s type veth peer name eth0 netns %s", names[0], names[1])
	}
	for i, name := range names {
		runOn(t, nil, "ip -n %s address add 192.0.2.%d/30 dev eth0", name, i+1)
		runOn(t, nil, "ip -n %s link set eth0 up", name)
	}
	return link{[]string{"ip", "netns", "exec", names[0]}, []string{"ip", "netns", "exec", names[1]}, "192.0.2.2"}
}

// runOn runs a command line on one side of a link, or with nil on this host.
func runOn(t testing.TB, side []string, format string, arguments ...any) {
	lab.Run(t, slices.Concat(side, strings.Fields(fmt.Sprintf(format, arguments...)))...)
}

// anyPort is an address of the destination whose port the kernel picks.
func (l link) anyPort() string { return net.JoinHostPort(l.host, "0") }
