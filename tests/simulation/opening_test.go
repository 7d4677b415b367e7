package simulation

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func TestAllLanesConnectAtOnce(t *testing.T) {
	const dialTime = time.Second
	for _, channels := range []int{0, 2, 32} {
		guest := qemusim.Config{Blocks: []qemusim.Block{{Name: "ram", Pages: 40, Shared: true}}, Multifd: channels, Style: qemusim.QEMU72}
		var began time.Time
		var took time.Duration
		simulate(t, scenario{Guest: guest, Transport: session.TCP, Latency: time.Microsecond, Buffer: 1 << 20}, func(w *world) {
			began = time.Now()
			w.sourceConfig.Dial = func(ctx context.Context, address string) (net.Conn, error) {
				time.Sleep(dialTime)
				return w.link.dial(ctx, address)
			}
			w.atRAMEnd = func() { took = time.Since(began) }
		}, func(w *world) {
			// The first dial is the session's own.
			if judge(w); took/dialTime != 2 {
				t.Errorf("with %d channels, the pages had arrived after the time for %d dials, not 2", channels, took/dialTime)
			}
		})
	}
}
