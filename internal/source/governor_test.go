package source

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func TestTheGovernorKnowsTheRateAndWhatTheFirstPassHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g governor
		g.measure([]rdmaproto.Block{{Size: 1000}, {Size: 500}})
		g.reach(1, 100)
		g.reach(0, 900) // a channel that is behind
		for range 1000 {
			g.took(10_000)
			time.Sleep(time.Millisecond)
		}
		if rate, left := g.look(1); math.Abs(rate-10e6) > 0.2e6 || left != 400 {
			t.Errorf("the rate is %.0f, with %.0f bytes left", rate, left)
		}
		time.Sleep(10 * smoothing)
		if rate, left := g.look(2); rate > 1000 || left != 0 {
			t.Errorf("after a pause, in the second pass, the rate is %.0f, with %.0f bytes left", rate, left)
		}
	})
}
