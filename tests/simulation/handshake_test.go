package simulation

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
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
