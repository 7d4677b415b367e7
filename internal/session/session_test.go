package session

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func TestOnceServingHasEndedALaneRejoinsAndASessionIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, explicit(time.Minute), explicit(time.Minute))
		p.endServing()
		p.link.set(down)
		p.link.set(up)
		p.works()
		if _, err := p.dial(byDefault); err == nil || !strings.Contains(err.Error(), "takes no more migrations") {
			t.Errorf("a new session gives %v", err)
		}
	})
}

func TestALaneThatIsRetiredWhileItDialsIsNotMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		if err := p.source.GrowPool(t.Context(), 1); err != nil {
			t.Fatal(err)
		}
		p.link.set(refusing)
		time.Sleep(5 * time.Millisecond) // every lane is between two dials
		for _, s := range []*Session{&p.source.Session, &p.destination.Session} {
			s.state.Update(func() { s.poolRetired = true }) // as a fence does
		}
		p.link.set(up)
		time.Sleep(time.Minute)
		p.works()
	})
}

// burst sends n requests in one batch, so that all arrive before any reply is acknowledged.
func burst(t *testing.T, s *Session, kind string, n int) {
	var batch []byte
	for id := range uint64(n) {
		batch, _ = rdmaproto.Envelope{Type: kind, ID: 1 + id}.Append(batch)
	}
	if err := s.control.lane.Write(t.Context(), batch); err != nil {
		t.Fatal(err)
	}
}

func TestAPingFromEachChannelAtOnceIsAnswered(t *testing.T) {
	for name, toSource := range map[string]bool{"to the destination": false, "to the source": true} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, explicit(time.Minute), explicit(time.Minute))
			asker := &p.source.Session
			if toSource {
				asker = &p.destination.Session
			}
			var answered atomic.Int32
			for range rdmaproto.MaxChannels {
				go func() {
					if asker.ping(t.Context()) == nil {
						answered.Add(1)
					}
				}()
			}
			time.Sleep(time.Minute)
			if answered.Load() != rdmaproto.MaxChannels {
				t.Fatalf("%d of %d were answered", answered.Load(), rdmaproto.MaxChannels)
			}
		})
	}
}

func TestAnUnknownRequestEndsTheSession(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		burst(t, &p.destination.Session, "teleport", 1)
		p.givesUp(&p.source.Session, time.Now(), 0, `"teleport"`)
	})
}

func TestAPingIsNotAnsweredWhileTheLinkIsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		p.link.set(oneWay)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		if p.source.ping(ctx) == nil {
			t.Error("it was answered")
		}
	})
}

func TestAFloodOfRequestsEndsTheSession(t *testing.T) {
	for name, received := range map[string]bool{"that wait": false, "that are being handled": true} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, explicit(time.Minute), explicit(time.Minute))
			burst(t, &p.source.Session, "register", maxRequests)
			for i := 0; received && i < maxRequests; i++ {
				if _, err := p.destination.Receive(t.Context()); err != nil {
					t.Fatal(err)
				}
			}
			p.works()
			burst(t, &p.source.Session, "register", 1)
			p.givesUp(&p.destination.Session, time.Now(), 0, "requests out at once")
		})
	}
}

func TestWhatThePeerHasSaidBeforeAFailureIsStillReceived(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		burst(t, &p.source.Session, "register", 20)
		p.source.Abort(rdmaproto.Failure{Cause: "no room"})
		p.givesUp(&p.destination.Session, time.Now(), 0, "no room")
		for i := range 21 {
			if _, err := p.destination.Receive(t.Context()); (err == nil) != (i < 20) {
				t.Fatalf("message %d gives %v", i, err)
			}
		}
	})
}

func TestThePeersFailureIsHeardOrNil(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		if failure := p.source.PeerFailure(time.Second); failure != nil {
			t.Errorf("heard %+v from a healthy peer", failure)
		}
		p.destination.Abort(rdmaproto.Failure{Cause: "no\nroom", SourceKeepsGuest: true})
		if failure := p.source.PeerFailure(time.Second); failure == nil || failure.Cause != "no?room" || !failure.SourceKeepsGuest {
			t.Errorf("heard %+v, and the session gives %v", failure, context.Cause(p.source.Context()))
		}
	})
}
