package simulation

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
)

// These tests are of how connections begin and end on real NICs, which Soft-RoCE does not show.

// onEachModel runs test in a bubble for each family, on a link that settings may change.
func onEachModel(t *testing.T, change func(*nic.Settings), test func(*testing.T, *nic.Network)) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		synctest.Test(t, func(t *testing.T) {
			settings := linkOf(profile, 100, 100*time.Microsecond)
			if change != nil {
				change(&settings)
			}
			network := nic.New(settings)
			t.Cleanup(func() { wantTidy(t, network) })
			test(t, network)
		})
	})
}

func TestModelAnAbandonedDialHoldsNothingUp(t *testing.T) {
	onEachModel(t, func(s *nic.Settings) { s.Unanswered = func() bool { return true } }, func(t *testing.T, network *nic.Network) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		_, _, err := fabrictest.Listen(t, network.Provider(), netip.Addr{}).Link.Dial(ctx, nil)
		if took := time.Since(began); err == nil || took > time.Second {
			t.Errorf("after %v, the dial gives %v", took, err)
		}
		if _, pinned := network.Near.LockedMemory(); pinned > mib {
			t.Errorf("%d bytes stay pinned, which is more than the queues take", pinned)
		}
	})
}

func TestModelADeadConnectionClosesAtOnce(t *testing.T) {
	onEachModel(t, nil, func(t *testing.T, network *nic.Network) {
		pair := fabrictest.Listen(t, network.Provider(), netip.Addr{}).Connect(t)
		pair.Deliver(t)
		network.Cut(true, func(int) bool { return true })
		pair.Near.Close()
		pair.Far.Close()
		if near, far := network.Near.Usage().Lingered, network.Far.Usage().Lingered; near+far > 0 {
			t.Errorf("the dialling end waits for %v, and the other for %v", near, far)
		}
	})
}

func TestModelAWriteOnTheWireCannotLandAfterTheFence(t *testing.T) {
	onEachModel(t, nil, func(t *testing.T, network *nic.Network) {
		pair := fabrictest.Listen(t, network.Provider(), netip.Addr{}).Connect(t)
		mem, region := pair.Register(t, 4096, fabric.Pinned)
		must(t, pair.Near.Post([]fabric.Write{fabrictest.At(region, 0, pair.Expose(t, len(mem)))}, nil))
		network.Strand(0, func(int) bool { return true }) // so the news of the fence does not stop it
		must(t, pair.Domain.Revoke())
		time.Sleep(time.Second)
		fabrictest.Untouched(t, mem)
	})
}

func TestModelABusyPortIsSkipped(t *testing.T) {
	onEachModel(t, nil, func(t *testing.T, network *nic.Network) {
		other, err := network.Far.NewEndpoint()
		must(t, err)
		defer other.Close()
		must(t, other.Bind(netip.AddrPortFrom(network.Far.Source(netip.Addr{}), rdma.DefaultFirstPort)))
		must(t, other.Listen(1))
		port := fabrictest.Listen(t, network.Provider(), netip.Addr{})
		if port.Connect(t).Deliver(t); netip.MustParseAddrPort(port.Addrs()[0]).Port() != rdma.DefaultFirstPort+1 {
			t.Errorf("it listens on %v", port.Addrs())
		}
	})
}

func TestModelPortsWithDifferentMTUsBreakNoLane(t *testing.T) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		for _, mtu := range [][2]int{{4096, 1024}, {1024, 4096}} {
			s := large(profile, false, 0)
			s.Transport = session.Auto
			simulate(t, s, func(w *world) { w.link.nic.Near.MTU, w.link.nic.Far.MTU = mtu[0], mtu[1] }, func(w *world) {
				judge(w)
				r, refused := w.source.Report(), mtu[0] > mtu[1] && !profile.IWARP
				if r.Reconnects > 0 || (r.Transport == session.TCP) != refused || strings.Contains(r.TransportReason, "the same MTU") != refused {
					w.t.Errorf("with the MTUs %v: %+v", mtu, r)
				}
			})
		}
	})
}

// A connection request that is lost comes again only after the switchover's time is up. The source
// may learn that the guest is stopped only after the break, when it has begun to dial.
func TestModelTheSwitchoverWaitsForNoRDMAConnection(t *testing.T) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		for _, encrypt := range []string{"", "source"} {
			s := large(profile, false, 0)
			s.From, s.To, s.Guest.ReturnPath, s.Encrypt = handover.QMP, handover.QMP, true, encrypt
			s.Faults = []fault{{Kind: reset, From: stopped, After: 4}}
			simulate(t, s, func(w *world) { w.link.nic.Unanswered = func() bool { return w.hasReached(stopped) } }, func(w *world) {
				if judge(w); w.source.Report().Transport != session.TCP {
					w.t.Errorf("no lane has gone on over TCP: %+v", w.source.Report())
				}
			})
		}
	})
}

// Credits travel in the clear, so somebody who holds back all records can still send those.
func TestModelForgedCreditsAreNoSignOfLife(t *testing.T) {
	s := large(nic.MLX5, true, 0)
	s.Encrypt = "source"
	var began, noticed time.Time
	simulate(t, s, func(w *world) {
		network := w.link.nic
		w.meddle = func(_ int, data []byte) []byte {
			if began.IsZero() && w.hasReached(pooling) {
				began = time.Now()
				network.Cut(true, func(int) bool { return true })
				w.strikes.Go(func() {
					for dials := network.Near.Usage().Dials; network.Near.Usage().Dials == dials && time.Since(began) < time.Minute; time.Sleep(time.Second) {
						network.Forge(make([]byte, 4))
					}
					noticed = time.Now()
				})
			}
			return data
		}
	}, func(w *world) {
		if judge(w); began.IsZero() || noticed.Sub(began) > 6*time.Second {
			w.t.Errorf("the silence from %v is noticed after %v", began, noticed.Sub(began))
		}
	})
}
