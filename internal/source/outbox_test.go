package source

import (
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/stream"
)

// The seal does not wait for the stripes, so the devices' state is read while they may yet
// have to send their pages again.
func TestTheRingKeepsAStripesPagesAfterPlacingHasEnded(t *testing.T) {
	r, err := newRing(minRing)
	if err != nil {
		t.Fatal(err)
	}
	defer r.close()
	own, stripe := lane.New(lane.Discard), lane.New(lane.Discard)
	o := outbox{ring: r, tracker: new(report.Tracker), pass: new(atomic.Int64), own: parcel{lane: own}, stripes: []*lane.Lane{stripe}}
	r.end = 100
	o.addPage(stream.Record{Kind: stream.Delta, Data: r.unread()}, 4096)
	r.consume(100)
	if _, err := o.post(t.Context()); err != nil {
		t.Fatal(err)
	}
	o.endPlacing(own)
	if position, queuedOn, _ := o.oldest(); position != 0 || queuedOn != stripe {
		t.Errorf("the ring is free up to %d", position)
	}
}
