package simulation

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// The stand-in for TLS compresses as well as its plain text. So a proxy that took even a
// sample of it would go on to save bytes, as it does on the same guest without TLS.
func TestAStreamUnderQEMUsTLSIsNotSampledForCompression(t *testing.T) {
	for _, way := range []string{lane.Auto, lane.Fast, lane.Strong} {
		for _, obstacle := range []qemusim.Obstacle{qemusim.TLS, qemusim.UnknownConfig} {
			t.Run(way+" with "+string(obstacle), func(t *testing.T) {
				s := busy(func(g *qemusim.Config) { g.Obstacle, g.Lifelike, g.Multifd, g.Blocks[0].Pages = obstacle, true, 2, 250 })
				s.Backing, s.Compress, s.Cap = holes, way, 1<<20
				if saved := mustComplete(t, s, nil).BytesSavedByCompression; (saved == 0) != (obstacle == qemusim.TLS) {
					t.Errorf("compression has saved %d bytes", saved)
				}
			})
		}
	}
}
