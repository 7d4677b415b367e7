package verbs_test

import (
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestVerbsTimers(t *testing.T) {
	d := labDevice(t)
	timers := func(conn fabric.Conn) verbs.Timers {
		timers, err := conn.(interface{ Timers() (verbs.Timers, error) }).Timers()
		lab.Check(t, err)
		return timers
	}
	for roundTrip, want := range map[time.Duration]uint8{100 * time.Microsecond: 14, 50 * time.Millisecond: 17} {
		options := fabrictest.Options(t)
		options.RoundTrip = roundTrip
		pair := fabrictest.ListenWith(t, new(rdma.Provider), d.addr, options).Connect(t)
		pair.Deliver(t)
		if near, far := timers(pair.Near), timers(pair.Far); near.AckTimeout != want || far != (verbs.Timers{AckTimeout: want, RNRTimer: 12}) {
			t.Errorf("at %v, the dialling end has %+v and the other %+v", roundTrip, near, far)
		}
	}
}

// The conformance suite shows that no write lands after it.
func TestVerbsTheFenceNeedsNoDestruction(t *testing.T) {
	d := labDevice(t)
	noLeaks(t)
	pair := fabrictest.Listen(t, new(rdma.Provider), d.addr).Connect(t)
	pair.Deliver(t)
	lab.Check(t, pair.Domain.Revoke())
	pair.Near.Close()
	if pairs := sh(t, "rdma resource show qp link %s/1", d.name); strings.Count(pairs, "type RC") != 1 || !strings.Contains(pairs, "state ERR") {
		t.Errorf("the queue pairs are:\n%s", pairs)
	}
}
