package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

var made int // of devices, so that none shares a name or an address with a former one

func newDevice(prefix string, host int) device {
	made++
	return device{fmt.Sprint(prefix, made), fmt.Sprint(prefix, "net", made), netip.AddrFrom4([4]byte{10, 0, byte(made), byte(host)})}
}

func (d device) addr6() netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("fd00:%d::%d", d.addr.As4()[2], d.addr.As4()[3]))
}

// setUp returns the commands that put the device on its interface.
func (d device) setUp() string {
	return fmt.Sprintf("ip address add %[2]v/24 dev %[1]s; ip address add %[3]v/64 dev %[1]s nodad; ip link set %[1]s mtu 9000 up; %[4]s",
		d.link, d.addr, d.addr6(), d.add())
}

func (d device) add() string {
	return fmt.Sprintf("rdma link add %s type %s netdev %s", d.name, os.Getenv("RDMA_VM"), d.link)
}

// deleteLater removes the interface, and with it the device, at the test's end.
func (d device) deleteLater(t *testing.T) {
	t.Cleanup(func() { _ = exec.Command("ip", "link", "delete", d.link).Run() }) // a namespace may have taken it along
}

// spareDevice returns a device that the test may remove.
func spareDevice(t *testing.T) device {
	labDevice(t)
	d := newDevice("spare", 1)
	d.deleteLater(t)
	sh(t, "ip link add %s type dummy; %s", d.link, d.setUp())
	return d
}

// farHost is a network namespace. Its links carry real packets, which those of a
// device that talks to itself do not.
type farHost struct {
	namespace string
	links     []link
}

type link struct{ near, far device }

func newFarHost(t *testing.T, links int) *farHost {
	labDevice(t)
	h := &farHost{namespace: fmt.Sprint("far", made)}
	sh(t, "ip netns add %s", h.namespace)
	t.Cleanup(func() { _ = exec.Command("ip", "netns", "delete", h.namespace).Run() })
	for range links {
		k := link{near: newDevice("near", 1)}
		k.far = device{fmt.Sprint("far", made), fmt.Sprint("farnet", made), k.near.addr.Next()}
		k.near.deleteLater(t)
		// A queue that comes after the first traffic is not used.
		sh(t, "ip link add %s type veth peer %s netns %s; tc qdisc add dev %[1]s root netem limit 100000; %[4]s; %[5]s %[6]s sh -ec '%[7]s'",
			k.near.link, k.far.link, h.namespace, k.near.setUp(), h.prefix()[0], h.prefix()[1], k.far.setUp())
		h.links = append(h.links, k)
	}
	return h
}

func (h *farHost) prefix() []string { return []string{"nsenter", "--net=/run/netns/" + h.namespace} }

// cut loses all that goes to the far host, and tells nobody.
func (k link) cut(t *testing.T) {
	sh(t, "tc qdisc change dev %s root netem limit 100000 loss 100%%", k.near.link)
}
func (k link) mend(t *testing.T) {
	sh(t, "tc qdisc change dev %s root netem limit 100000 loss 0%%", k.near.link)
}

// start starts the receiver at the far host, and the sender here. Their session
// takes the first link.
func (h *farHost) start(t *testing.T, p lab.Proxies, from, to *lab.VM) (sender, receiver *lab.Process) {
	far := p
	if far.Prefix = h.prefix(); far.Listen == "" {
		far.Listen = netip.AddrPortFrom(h.links[0].far.addr, 0).String()
	}
	receiver, address := far.StartReceiver(t, "--qmp", to.QMP)
	return p.StartSender(t, address, "--qmp", from.QMP), receiver
}

// farProvider listens at the far host, and dials from here.
type farProvider struct {
	rdma.Provider
	host *farHost
}

func (p *farProvider) Listen(local netip.Addr, peers []netip.Addr, options fabric.Options) (listener fabric.Listener, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // the thread ends with the goroutine
		var namespace *os.File
		if namespace, err = os.Open("/run/netns/" + p.host.namespace); err != nil {
			return
		}
		defer namespace.Close()
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			listener, err = p.Provider.Listen(local, peers, options)
		}
	}()
	<-done
	return listener, err
}

func (h *farHost) listen(t *testing.T, provider rdma.Provider) fabrictest.Port {
	return fabrictest.Listen(t, &farProvider{provider, h}, h.links[0].far.addr)
}
