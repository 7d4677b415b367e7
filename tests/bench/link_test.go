package bench

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

type linkKind int

const (
	loopback linkKind = iota
	shapedLink
	rdmaLink
)

// link joins two hosts. source and destination are commands that run a program there.
type link struct {
	source, destination []string
	host                string // the destination's address
}

func (kind linkKind) open(t testing.TB) link {
	switch kind {
	case rdmaLink:
		return link{host: os.Getenv("RDMA_ADDR")}
	case shapedLink:
		return shape(t)
	}
	return link{host: "127.0.0.1"}
}

// shape joins two new network namespaces at 2.5 Gbit/s.
func shape(t testing.TB) link {
	lab.NeedRoot(t)
	ip := func(format string, arguments ...any) {
		lab.Run(t, strings.Fields("ip "+fmt.Sprintf(format, arguments...))...)
	}
	var names [2]string
	for i := range names {
		names[i] = fmt.Sprintf("qrdma-bench-%d-%d", os.Getpid(), i)
		ip("netns add %s", names[i])
		t.Cleanup(func() { ip("netns delete %s", names[i]) })
	}
	ip("link add eth0 netns %s type veth peer name eth0 netns %s", names[0], names[1])
	for i, name := range names {
		ip("-n %s address add 192.0.2.%d/30 dev eth0", name, i+1)
		ip("-n %s link set eth0 up", name)
		ip("netns exec %s tc qdisc add dev eth0 root tbf rate 2.5gbit burst 1mb latency 20ms", name)
	}
	return link{[]string{"ip", "netns", "exec", names[0]}, []string{"ip", "netns", "exec", names[1]}, "192.0.2.2"}
}

// anyPort is an address of the destination whose port the kernel picks.
func (l link) anyPort() string { return net.JoinHostPort(l.host, "0") }
