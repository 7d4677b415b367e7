package simulation

import (
	"context"
	"errors"
	"io"
	"net"
	"regexp"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func TestEachSideGoesThroughThePhasesInOrder(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*qemusim.Config)
		want   []string
	}{
		"placed": {nil, []string{"prepared", "placing", "committed", "loaded", "released", "done"}},
		"placed, and then relayed": {func(g *qemusim.Config) { g.Obstacle = qemusim.UnknownCommand },
			[]string{"prepared", "placing", "relaying", "committed", "loaded", "released", "done"}},
		"by postcopy": {func(g *qemusim.Config) { g.EnablePostcopy(true, false) },
			[]string{"prepared", "placing", "committed", "postcopy", "loaded", "released", "done"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := busy(c.change)
			s.From, s.To, s.Backing = handover.QMP, handover.QMP, holes
			simulate(t, s, nil, func(w *world) {
				judge(w)
				for _, side := range []string{"source", "destination"} {
					var got []string
					for _, line := range regexp.MustCompile(`of=`+side+` .*phase changed.* to=(\w+)`).FindAllSubmatch(w.logs.text, -1) {
						got = append(got, string(line[1]))
					}
					if !slices.Equal(got, c.want) {
						w.t.Errorf("the %s goes through %v", side, got)
					}
				}
			})
		})
	}
}

// failingReads has an error in the place of its end.
type failingReads struct {
	net.Conn
	err error
}

func (c failingReads) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, io.EOF) {
		err = c.err
	}
	return n, err
}

func TestAReadErrorFromTheDestinationQEMUIsNoCleanClose(t *testing.T) {
	for err, reason := range map[error]string{syscall.EIO: "input/output error", syscall.ECONNRESET: "unread"} {
		simulate(t, busy(func(g *qemusim.Config) { g.Obstacle = qemusim.TLS }), func(w *world) {
			w.toQEMU = func(conn net.Conn) net.Conn { return failingReads{conn, err} }
		}, func(w *world) {
			if wantError(w, w.dest.err, reason); !handover.IsUnknown(w.dest.err) {
				w.t.Error("the guest is left to the source, although QEMU may have loaded it")
			}
		})
	}
}

func TestTheProbeWaitsForABusyQEMU(t *testing.T) {
	eachStyle(t, func(t *testing.T, style qemusim.Style) {
		mustStrip(t, busy(func(g *qemusim.Config) { g.Multifd, g.Style = 2, style }), func(w *world) {
			pause := time.Minute
			w.loader.Loaded = func() {
				time.Sleep(pause)
				pause = 0
			}
		})
	})
}

// The destination QEMU reads nothing until all its channels have connected, so it does not
// see the main one end. The world's watchdog tells if the proxies wait for it.
func TestASourceQEMUThatGivesUpBeforeAllChannelsAreThroughLeavesNoProxyWaiting(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*qemusim.Config)
		// cancelAt is the channel at whose first write QEMU is cancelled.
		cancelAt int
	}{
		"a multifd channel under TLS":     {func(g *qemusim.Config) { g.Obstacle, g.Multifd = qemusim.TLS, 3 }, 1},
		"the preempt channel of QEMU 7.2": {func(g *qemusim.Config) { g.Style = qemusim.QEMU72; g.EnablePostcopy(true, true) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := busy(c.change)
			s.Backing = holes
			simulate(t, s, func(w *world) {
				w.meddle = func(channel int, data []byte) []byte {
					if channel == c.cancelAt {
						time.AfterFunc(time.Microsecond, w.stop[cancelMigration])
					}
					return data
				}
			}, func(w *world) {
				if w.checkSafe(); w.source.err == nil || w.dest.err == nil {
					w.t.Error("a proxy reports success")
				}
			})
		})
	}
}

func TestALaneWhoseFirstAnswerIsLostIsDialledAgainAtSwitchover(t *testing.T) {
	s := busy(func(g *qemusim.Config) { g.Multifd, g.Rounds, g.ReturnPath = 2, 0, false })
	s.From, s.Transport, s.Buffer = handover.QMP, session.TCP, 1<<20 // QEMU writes all at once, and stops the guest
	simulate(t, s, func(w *world) {
		var dials atomic.Int32
		w.sourceConfig.Dial = func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := w.link.dial(ctx, address)
			if dials.Add(1) == 3 && err == nil { // behind the control lane and the main channel's
				conn.(*end).update(func() { conn.(*end).peer.silent = true })
			}
			return conn, err
		}
	}, judge)
}
