package simulation

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// resetting is reset at one of its reads or writes, and what that would have carried is lost.
type resetting struct {
	*end
	callsLeft *atomic.Int32
}

func (r resetting) Read(p []byte) (int, error) {
	n, err := r.end.Read(p)
	if r.callsLeft.Add(-1) == 0 {
		r.reset()
		return r.end.Read(p)
	}
	return n, err
}

func (r resetting) Write(p []byte) (int, error) {
	if r.callsLeft.Add(-1) == 0 {
		r.reset()
	}
	return r.end.Write(p)
}

// The destination is that of receive, which takes one migration. With encryption, each lane
// opens only if both sides have their secret from the same connection.
func TestAMigrationOutlastsAResetAtEachStepOfTheFirstHandshake(t *testing.T) {
	const calls = 8 // more than a handshake makes, with TLS too
	for _, encrypt := range []string{"", "source", "destination"} {
		for call := range int32(calls) {
			t.Run(fmt.Sprintf("encrypted by %q/call %d", encrypt, call), func(t *testing.T) {
				s := transcribed
				s.Guest = large(nic.MLX5, false, 0).Guest
				s.Guest.Blocks[0].Pages = 64
				s.Transport, s.NIC, s.Encrypt = session.RDMA, &nic.Settings{Profile: nic.MLX5, Rate: gigabit}, encrypt
				var callsLeft, dials atomic.Int32
				callsLeft.Store(call + 1)
				simulate(t, s, func(w *world) {
					w.sourceConfig.Dial = func(ctx context.Context, address string) (net.Conn, error) {
						conn, err := w.link.dial(ctx, address)
						if dials.Add(1) == 1 {
							conn = resetting{conn.(*end), &callsLeft}
						}
						return conn, err
					}
				}, func(w *world) {
					r := w.source.Report()
					if w.source.err != nil || w.dest.err != nil || w.loaded != nil || !w.started {
						w.t.Fatalf("the source says %v, and the destination %v", w.source.err, w.dest.err)
					}
					if r.Reconnects != 1 || r.Transport != session.RDMA || r.Encrypted != (encrypt != "") {
						w.t.Errorf("the report: %+v", r)
					}
					w.checkSafe()
				})
			})
		}
	}
}

// halfOpen is a fabric whose dials fail after the peer has accepted them.
type halfOpen struct{ fabric.Provider }

func (f halfOpen) Links(addrs []string, options fabric.Options) ([]fabric.Link, error) {
	links, err := f.Provider.Links(addrs, options)
	for i, link := range links {
		links[i] = halfOpenLink{link}
	}
	return links, err
}

type halfOpenLink struct{ fabric.Link }

func (l halfOpenLink) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	if conn, _, err := l.Link.Dial(ctx, greeting); err == nil {
		conn.Close()
	}
	return nil, nil, syscall.ETIMEDOUT
}

// The destination waits for the lane that it has accepted, even if no page will ever need that.
func TestAnRDMADialThatFailsOnlyAtTheSourceLeavesTCP(t *testing.T) {
	for name, obstacle := range map[string]qemusim.Obstacle{"placed": "", "relayed": qemusim.TLS} {
		t.Run(name, func(t *testing.T) {
			s := busy(func(g *qemusim.Config) { g.Obstacle = obstacle })
			s.Transport, s.Backing, s.SetUp = session.Auto, holes, resumeTimeout+10*time.Second
			mustComplete(t, s, func(w *world) { w.sourceConfig.RDMA = halfOpen{w.sourceConfig.RDMA} })
		})
	}
}

// The destination has a domain then, and the source knows of none. Both must agree on whether the seal ends the pool.
func TestPostcopyResumesAfterAnRDMADialThatFailedOnlyAtTheSource(t *testing.T) {
	s := busy(func(g *qemusim.Config) { g.EnablePostcopy(true, false) })
	s.Transport, s.Backing, s.Faults = session.Auto, holes, []fault{{Kind: reset, From: packaged}}
	// Postcopy must outlast the wait for the peer's account of a refused lane.
	s.Guest.Blocks[0].Pages, s.Cap, s.Compress = 200, 64<<10, "off"
	mustComplete(t, s, func(w *world) { w.sourceConfig.RDMA = halfOpen{w.sourceConfig.RDMA} })
}
