package verbs_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func failsWith(t *testing.T, conn fabric.Conn, cause string) {
	t.Helper()
	lab.Contains(t, fabrictest.Failure(t, conn).Error(), cause)
}

func dialFailsWith(ctx context.Context, t *testing.T, link fabric.Link, cause string) {
	t.Helper()
	conn, _, err := link.Dial(ctx, []byte("hello"))
	if err == nil {
		conn.Close()
	}
	lab.Contains(t, fmt.Sprint(err), cause)
}

func TestVerbsConnectionEvents(t *testing.T) {
	h := newFarHost(t, 1)
	k := h.links[0]
	run := func(name string, test func(*testing.T, fabrictest.Port)) {
		t.Run(name, func(t *testing.T) {
			noLeaks(t)
			port := h.listen(t, rdma.Provider{})
			test(t, port)
			h.listen(t, rdma.Provider{}).Connect(t).Deliver(t)
		})
	}
	run("nothing listens", func(t *testing.T, port fabrictest.Port) {
		port.Close()
		dialFailsWith(t.Context(), t, port.Link, "nothing listens for RDMA there")
	})
	run("the address does not resolve", func(t *testing.T, _ fabrictest.Port) {
		links, err := new(rdma.Provider).Links([]string{netip.AddrPortFrom(k.far.addr.Next(), 5000).String()}, fabrictest.Options(t))
		lab.Check(t, err)
		dialFailsWith(t.Context(), t, links[0], "no RDMA device of this host reaches that address")
	})
	run("the peer disconnects", func(t *testing.T, port fabrictest.Port) {
		for _, closer := range []int{0, 1} {
			pair := port.Connect(t)
			pair.Deliver(t)
			ends := []fabric.Conn{pair.Near, pair.Far}
			ends[closer].Abort()
			failsWith(t, ends[1-closer], "the peer closed the RDMA connection")
		}
	})
	run("the link is cut", func(t *testing.T, port fabrictest.Port) {
		pair := port.Connect(t)
		pair.Deliver(t)
		k.cut(t)
		defer k.mend(t)
		lab.Check(t, pair.Near.Post(nil, nil))
		failsWith(t, pair.Near, "retry counter exceeded")
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		dialFailsWith(ctx, t, port.Link, "timed out connecting")
	})
	run("the connection manager gives up", func(t *testing.T, port fabrictest.Port) {
		lab.Long(t) // it tries for over a minute
		port.Connect(t).Deliver(t)
		k.cut(t)
		defer k.mend(t)
		dialFailsWith(t.Context(), t, port.Link, "the peer is unreachable over RDMA")
	})
}

func TestVerbsDeviceRemovalIsExplained(t *testing.T) {
	for _, end := range []string{"near", "far"} {
		t.Run(end, func(t *testing.T) {
			h := newFarHost(t, 1)
			noLeaks(t)
			pair := h.listen(t, rdma.Provider{}).Connect(t)
			pair.Register(t, page, fabric.Pinned)
			pair.Deliver(t)
			conn, d := pair.Near, h.links[0].near
			if end == "far" {
				conn, d = pair.Far, h.links[0].far
			}
			sh(t, "rdma link delete %s", d.name)
			failsWith(t, conn, "the RDMA device was removed")
		})
	}
}

// The main thread sees the first device, so that it lies far from those that others see.
var _, _ = verbs.System{}.Devices()

// Each device is first seen by a thread of its own, as in a daemon that runs long.
func TestVerbsDevicesComeAndGo(t *testing.T) {
	staying := labDevice(t)
	d := spareDevice(t)
	for range 3 {
		sh(t, "rdma link delete %s; %s", d.name, d.add())
		checked := make(chan error, 1)
		go func() {
			runtime.LockOSThread()
			_, err := new(rdma.Provider).Attributes(d.name)
			_, other := new(rdma.Provider).Attributes(staying.name)
			checked <- errors.Join(err, other)
			<-t.Context().Done() // a thread that ends would pass its arena on
		}()
		lab.Eventually(t, "the devices to be listed", func() bool { return len(checked) > 0 })
		lab.Check(t, <-checked)
	}
}

func TestVerbsABondsFailoverChangesTheAddress(t *testing.T) {
	labDevice(t)
	d := newDevice("bonded", 1)
	d.deleteLater(t)
	sh(t, `ip link add %[1]s type bond mode active-backup miimon 100 fail_over_mac active
		for leg in a b; do ip link add %[1]s$leg master %[1]s type dummy; done; %[2]s`, d.link, d.setUp())
	noLeaks(t)
	port := fabrictest.Listen(t, new(rdma.Provider), d.addr)
	pair := port.Connect(t)
	pair.Deliver(t)
	sh(t, "ip link set %[1]s type bond active_slave %[1]sb", d.link)
	failsWith(t, pair.Near, "the RDMA device's address changed")
	port.Connect(t).Deliver(t)
}

// The target of a WRITE has no request of its own that could fail.
func TestVerbsABadWriteIsExplained(t *testing.T) {
	d := labDevice(t)
	noLeaks(t)
	pair := fabrictest.Listen(t, new(rdma.Provider), d.addr).Connect(t)
	_, region := pair.Register(t, page, fabric.Pinned)
	lab.Check(t, pair.Near.Post([]fabric.Write{fabrictest.At(region, page, pair.Expose(t, page))}, nil))
	near, far := fabrictest.Failure(t, pair.Near), fabrictest.Failure(t, pair.Far)
	if lab.Contains(t, far.Error(), "the RDMA device reports: "); isSoftRoCE() {
		lab.Contains(t, near.Error(), "work completion: remote access error")
	}
}

func TestVerbsAWriteOnTheWireCannotLandAfterRevoke(t *testing.T) {
	for _, revoked := range []bool{false, true} {
		t.Run(fmt.Sprint("revoked ", revoked), func(t *testing.T) {
			h := newFarHost(t, 1)
			link := h.links[0].near.link
			noLeaks(t)
			pair := h.listen(t, rdma.Provider{}).Connect(t)
			mem, region := pair.Register(t, page, fabric.Pinned)
			data := pair.Expose(t, page)
			pair.Deliver(t)

			sh(t, "tc qdisc add dev %s parent $(tc qdisc show dev %[1]s | cut -d' ' -f3)1 handle 2: plug limit 1000000", link)
			lab.Check(t, pair.Near.Post([]fabric.Write{fabrictest.At(region, 0, data)}, nil))
			failsWith(t, pair.Near, "retry counter exceeded") // so the packets wait in the queue
			if pinned := memlock.Pinned(); revoked {
				lab.Check(t, pair.Domain.Revoke())
				between(t, "VmPin, since revoking deregisters nothing", memlock.Pinned(), pinned, pinned)
			}
			fabrictest.Untouched(t, mem)
			sh(t, "tc qdisc change dev %s handle 2: plug release_indefinite", link)
			h.listen(t, rdma.Provider{}).Connect(t).Deliver(t) // this has come behind them
			if revoked {
				fabrictest.Untouched(t, mem)
			} else {
				lab.Eventually(t, "the write to land", func() bool { return string(mem) == string(data) })
			}
		})
	}
}

func TestVerbsRevokingCostsLessThanDeregistering(t *testing.T) {
	d := labDevice(t)
	lab.Long(t)
	for _, size := range []int{4 * MiB, 512 * MiB} {
		pair := fabrictest.Listen(t, new(rdma.Provider), d.addr).Connect(t)
		_, region := pair.Register(t, size, fabric.Pinned)
		pair.Deliver(t)
		began := time.Now()
		lab.Check(t, pair.Domain.Revoke())
		revoking, pinned := time.Since(began), memlock.Pinned()
		lab.Check(t, region.Close())
		t.Logf("%d MiB: revoking took %v, and deregistering %v", size/MiB, revoking, time.Since(began)-revoking)
		between(t, "bytes left to deregister after Revoke", pinned-memlock.Pinned(), uint64(size), uint64(size))
	}
}

func TestVerbsDeviceRemovalFallsBackToTCP(t *testing.T) {
	// TCP has TLS, but the pages that went before it were in the clear.
	t.Run("on a trusted network it is not called encrypted", func(t *testing.T) { fallBackToTCP(t, false) })
	t.Run("by default it stays encrypted", func(t *testing.T) {
		lab.Long(t)
		fallBackToTCP(t, true)
	})
}

func fallBackToTCP(t *testing.T, encrypted bool) {
	d := spareDevice(t)
	from := slow(t, guestSize)
	to := from.Guest.Await(t)
	p := lab.Proxies{
		Both: []string{"--device", d.name, "--registration", "chunk", "--tls-dir", certificates(t, "127.0.0.1")},
		Send: []string{"--channels", "2"},
	}
	if !encrypted {
		p.Both = append(p.Both, trusted...)
	}
	sender, receiver := p.Start(t, from, to)
	// That is more than two windows hold, so the peer has acknowledged some WRITEs.
	lab.Eventually(t, "8 MiB to land", func() bool {
		return lab.Difference(t, from, to, []lab.Range{{Start: 9 * MiB, Size: page}}) == ""
	})
	whileFrozen(from, func() { sh(t, "rdma link delete %s", d.name) }) // which waits for whoever holds the device
	sender.AwaitLog("a lane goes on over TCP")
	from.Converge()
	r := lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
	if r.Transport != "tcp" || !strings.Contains(r.TransportReason, "RDMA failed during the migration") || (r.BytesRDMA == 0) != encrypted {
		t.Errorf("the report: %+v", r)
	}
	if received := receiver.Report(); r.Encrypted != encrypted || received.Encrypted != encrypted {
		t.Errorf("the source says encrypted: %t, and the destination %t", r.Encrypted, received.Encrypted)
	}
	t.Log(summary(r))
}
