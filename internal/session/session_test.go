package session

import (
	"context"
	"strings"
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

// burst sends n requests in one batch, so that all arrive before any reply is
// acknowledged. It returns where the replies come.
func burst(t *testing.T, s *Session, kind string, n int) chan rdmaproto.Envelope {
	replies := make(chan rdmaproto.Envelope, n)
	var batch []byte
	s.control.mu.Lock()
	for range n {
		s.control.lastID++
		s.control.waiting[s.control.lastID] = replies
		batch, _ = rdmaproto.Envelope{Type: kind, ID: s.control.lastID}.Append(batch)
	}
	s.control.mu.Unlock()
	if err := s.control.lane.Write(t.Context(), batch); err != nil {
		t.Fatal(err)
	}
	return replies
}

func TestAPingFromEachChannelAtOnceIsAnswered(t *testing.T) {
	for name, toSource := range map[string]bool{"to the destination": false, "to the source": true} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, explicit(time.Minute), explicit(time.Minute))
			asker := &p.source.Session
			if toSource {
				asker = &p.destination.Session
			}
			replies := burst(t, asker, "ping", rdmaproto.MaxChannels)
			time.Sleep(time.Minute)
			if len(replies) != rdmaproto.MaxChannels {
				t.Fatalf("%d of %d were answered", len(replies), rdmaproto.MaxChannels)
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

func TestAFloodOfPingsEndsTheSession(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, explicit(time.Minute), explicit(time.Minute))
		burst(t, &p.source.Session, "ping", 2000)
		p.givesUp(&p.destination.Session, time.Now(), 0, "requests out at once")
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
