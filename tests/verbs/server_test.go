package verbs_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

var quiet = slog.New(slog.DiscardHandler)

// server takes one migration after another, as the daemon does, but without libvirt.
type server struct {
	address string
	budget  placement.Budget
	target  atomic.Pointer[dest.Receiver]
	ended   chan error
}

func serve(t *testing.T, config session.Config) *server {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	s := &server{address: listener.Addr().String(), ended: make(chan error, 1)}
	sessions := session.Server{Config: func() session.Config { return config }, Log: quiet}
	sessions.Admit = func(_ context.Context, peer *session.Destination) (session.Handler, error) {
		if peer.Hello.Check {
			return dest.NewCheck(peer, &s.budget), nil
		}
		return dest.New(peer, dest.Options{Host: s.target.Load().Host(), Budget: &s.budget,
			Tracker: report.NewTracker("", report.Destination, "", ""), Ended: func(err error) { s.ended <- err }}), nil
	}
	var serving sync.WaitGroup
	serving.Go(func() { sessions.Serve(t.Context(), listener) })
	t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait()
	})
	return s
}

// await starts the QEMU that the next migration goes to.
func (s *server) await(t *testing.T, g lab.Guest) *lab.VM {
	vm := g.Await(t)
	target := dest.Receiver{Log: quiet}
	release, err := target.ByQMP(t.Context(), vm.QMP)
	lab.Check(t, err)
	t.Cleanup(release)
	s.target.Store(&target)
	return vm
}

func (s *server) result(t *testing.T) error {
	lab.Eventually(t, "the destination to end", func() bool { return len(s.ended) > 0 })
	between(t, "the budget in use", s.budget.Used(), 0, 0)
	return <-s.ended
}

func TestVerbsTheNextMigrationWorksAfterDeviceRemoval(t *testing.T) {
	d := spareDevice(t)
	noLeaks(t)
	s := serve(t, session.Config{Transport: session.RDMA, RDMA: &rdma.Provider{Devices: []string{d.name}}})
	from, p := slow(t, guestSize), d.proxies()
	p.Send = []string{"--channels", "2"}
	s.await(t, from.Guest)
	sender := p.StartSender(t, s.address, "--qmp", from.QMP)
	awaitWrites(t, sender)
	whileFrozen(from, func() { sh(t, "rdma link delete %s", d.name) })
	sender.Expect(1, "lost the peer proxy", "RDMA")
	lab.Contains(t, fmt.Sprint(s.result(t)), "lost the peer proxy", "RDMA")

	sh(t, "%s", d.add())
	to := s.await(t, from.Guest)
	from.Converge()
	sender = p.StartSender(t, s.address, "--qmp", from.QMP)
	sender.Expect(0)
	lab.Check(t, s.result(t))
	byRDMA(t, sender.Report())
	lab.SameRAM(t, from, to)
}

// check sends one batch to a peer.
func check(t *testing.T, config session.Config, address string) (link source.Link, err error) {
	err = source.WithCheck(t.Context(), config, address, func(c *source.Check) error {
		_, err := c.Rate(1, false, 0)
		link = c.Link
		return err
	})
	return link, err
}

// meddler lets a test see each dial of a real provider.
type meddler struct {
	rdma.Provider
	dialled func(link fabric.Link, greeting []byte, conn fabric.Conn) fabric.Conn
}

func (m *meddler) Links(addrs []string, options fabric.Options) ([]fabric.Link, error) {
	links, err := m.Provider.Links(addrs, options)
	for i := range links {
		links[i] = meddledLink{links[i], m}
	}
	return links, err
}

type meddledLink struct {
	fabric.Link
	*meddler
}

func (k meddledLink) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	conn, answer, err := k.Link.Dial(ctx, greeting)
	if err == nil {
		conn = k.dialled(k.Link, greeting, conn)
	}
	return conn, answer, err
}

func TestVerbsTokens(t *testing.T) {
	d := labDevice(t)
	noLeaks(t)
	provider := rdma.Provider{Addresses: []netip.Addr{d.addr}}
	s := serve(t, session.Config{Transport: session.RDMA, RDMA: &provider})
	var once sync.Once
	link, err := check(t, session.Config{Transport: session.RDMA, RDMA: &meddler{provider,
		func(link fabric.Link, used []byte, conn fabric.Conn) fabric.Conn {
			once.Do(func() {
				changed := func(at int) []byte {
					greeting := bytes.Clone(used)
					greeting[at] ^= 0x40
					return greeting
				}
				join, _ := rdmaproto.ParseJoin(used)
				join.Attempt++
				for _, c := range []struct {
					greeting []byte
					reason   string
				}{
					{used, "the token has been used before"},
					{changed(len(used) - 1), "the token is not this migration's"},
					{join.Sign(make([]byte, rdmaproto.SecretSize)), "the token is not this migration's"},
					{changed(0), "not a qrdma-proxy"},
					{changed(5), "version 65 is not supported"},
					{nil, "not a qrdma-proxy"},
				} {
					_, _, err := link.Dial(t.Context(), c.greeting)
					lab.Contains(t, fmt.Sprint(err), "the peer refused: ", c.reason)
				}
			})
			return conn
		}}}, s.address)
	if lab.Check(t, err); link.Transport != session.RDMA || link.Reconnects > 0 {
		t.Errorf("the real lane has been disturbed: %+v", link)
	}
}

// flipper changes one bit on its way to the NIC, as faulty hardware might.
type flipper struct {
	fabric.Conn
	once *sync.Once
}

func (f flipper) Post(writes []fabric.Write, message [][]byte) error {
	if len(writes) > 0 {
		f.once.Do(func() { writes[0].Data[0][100] ^= 4 })
	}
	return f.Conn.Post(writes, message)
}

func TestVerbsVerifyCatchesAFlippedBit(t *testing.T) {
	d := labDevice(t)
	for _, verify := range []bool{true, false} {
		t.Run(fmt.Sprint("verify ", verify), func(t *testing.T) {
			if !verify {
				lab.Long(t)
			}
			noLeaks(t)
			provider, once := rdma.Provider{Addresses: []netip.Addr{d.addr}}, new(sync.Once)
			s := serve(t, session.Config{Transport: session.RDMA, RDMA: &provider, Verify: verify})
			from := paused(t, lab.Guest{})
			to := s.await(t, from.Guest)
			flipping := &meddler{provider, func(_ fabric.Link, _ []byte, conn fabric.Conn) fabric.Conn { return flipper{conn, once} }}
			err := source.FromQMP(t.Context(), source.Options{Session: session.Config{Transport: session.RDMA, RDMA: flipping},
				Peer: s.address, Log: quiet, Tracker: report.NewTracker("flip", report.Source, "", "")}, from.QMP, 1, nil)
			if verify {
				lab.Contains(t, fmt.Sprint(err), "verify: guest memory differs")
				lab.Contains(t, fmt.Sprint(s.result(t)), "verify: guest memory differs")
				return
			}
			lab.Check(t, err)
			lab.Check(t, s.result(t))
			lab.Contains(t, lab.Difference(t, from, to, lab.RAM(t, from)), "1 pages differ")
		})
	}
}
