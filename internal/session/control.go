package session

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unicode"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Incoming is a request or a notice from the peer.
type Incoming struct {
	rdmaproto.Envelope
	session *Session
}

// Decode fills message from the body.
func (in Incoming) Decode(message any) error {
	if len(in.Body) == 0 {
		return nil
	}
	if err := json.Unmarshal(in.Body, message); err != nil {
		return fmt.Errorf("malformed %.64q message from the peer: %.200w", in.Type, err)
	}
	return nil
}

// Reply answers a request, and may wait for the peer. It does nothing for a notice.
func (in Incoming) Reply(ctx context.Context, body any) error {
	if in.ID == 0 {
		return nil
	}
	in.session.control.open.Add(-1)
	return in.session.control.send(ctx, rdmaproto.Envelope{ID: in.ID}, body)
}

// Unexpected returns the error for a request that this side does not take. A notice needs
// no answer, so it is ignored and gives nil.
func (in Incoming) Unexpected() error {
	if in.ID == 0 {
		return nil
	}
	return fmt.Errorf("the peer sent the request %.64q, which this side does not take", in.Type)
}

// maxRequests bounds the peer's requests that have no reply yet, and its messages that wait for Receive.
const maxRequests = 64

// control is the sink of lane 0. The goroutine that delivers to it also takes the
// peer's acknowledgements, which alone make room on the lane, so it must never send.
type control struct {
	session *Session
	lane    *lane.Lane
	partial []byte
	inbox   chan Incoming
	open    atomic.Int32 // the peer's requests that have no reply yet

	mu      sync.Mutex // guards the fields below
	lastID  uint64
	waiting map[uint64]chan rdmaproto.Envelope
}

func newControl(s *Session) *control {
	c := &control{session: s, inbox: make(chan Incoming, maxRequests), waiting: map[uint64]chan rdmaproto.Envelope{}}
	c.lane = &lane.Lane{Stream: c}
	return c
}

// Notify sends a notice.
func (s *Session) Notify(ctx context.Context, notice rdmaproto.Message) error {
	return s.control.send(ctx, rdmaproto.Envelope{Type: notice.Type()}, notice)
}

// ping returns once the peer has been heard on the control lane. Its acknowledgement is the answer.
func (s *Session) ping(ctx context.Context) error {
	return cmp.Or(s.Notify(ctx, rdmaproto.Ping{}), s.control.lane.Drain(ctx))
}

// Receive returns the source's next request or notice. What that has said before the session fails still comes.
func (s *Destination) Receive(ctx context.Context) (Incoming, error) {
	select {
	case in := <-s.control.inbox:
		return in, nil
	case <-ctx.Done():
		return Incoming{}, context.Cause(ctx)
	case <-s.ctx.Done():
	}
	if len(s.control.inbox) > 0 {
		return <-s.control.inbox, nil
	}
	return Incoming{}, context.Cause(s.ctx)
}

// Idle says whether the peer has taken all control messages.
func (s *Session) Idle() bool { return s.control.lane.Queued() == 0 }

// Call sends a request and waits for the reply, which may be nil to be ignored.
// A request that fails has no reply: the peer ends the session instead.
func (s *Session) Call(ctx context.Context, request rdmaproto.Message, reply any) error {
	c, answered := s.control, make(chan rdmaproto.Envelope, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.waiting[id] = answered
	c.mu.Unlock()
	if err := c.send(ctx, rdmaproto.Envelope{Type: request.Type(), ID: id}, request); err != nil {
		return err
	}
	var answer rdmaproto.Envelope
	select {
	case answer = <-answered:
	case <-ctx.Done():
		if len(answered) == 0 {
			return context.Cause(ctx)
		}
		answer = <-answered
	}
	if reply == nil {
		return nil
	}
	answer.Type = request.Type()
	return Incoming{Envelope: answer}.Decode(reply)
}

func (c *control) send(ctx context.Context, e rdmaproto.Envelope, body any) (err error) {
	if body != nil {
		if e.Body, err = json.Marshal(body); err != nil {
			return err
		}
	}
	encoded, err := e.Append(nil)
	if err != nil {
		return err
	}
	return c.lane.Write(ctx, encoded)
}

func (c *control) Bytes(p []byte) error {
	c.partial = append(c.partial, p...)
	for {
		e, size, err := rdmaproto.CutEnvelope(c.partial)
		if size == 0 {
			return err
		}
		c.partial = c.partial[size:]
		if err := c.dispatch(Incoming{e, c.session}); err != nil {
			return err
		}
	}
}

func (c *control) dispatch(in Incoming) error {
	s := c.session
	switch in.Type {
	case "":
		c.mu.Lock()
		defer c.mu.Unlock()
		if answered, ok := c.waiting[in.ID]; ok {
			answered <- in.Envelope
			delete(c.waiting, in.ID)
		}
	case rdmaproto.Ping{}.Type(): // the lane acknowledges it
	case rdmaproto.Failure{}.Type():
		failure := new(rdmaproto.Failure)
		if err := in.Decode(failure); err != nil {
			return err
		}
		failure.Cause = Printable(failure.Cause)
		s.state.Update(func() { s.peerFailure = failure })
		s.fail(&PeerFailed{failure.Cause})
	default:
		if err := c.queue(in); err != nil {
			s.fail(err) // the lane lives on, so that the peer can be told
		}
	}
	return nil
}

// queue keeps a message for Receive.
func (c *control) queue(in Incoming) error {
	switch {
	case !c.session.accepts:
		return in.Unexpected()
	case in.ID != 0 && c.open.Add(1) > maxRequests || len(c.inbox) == maxRequests:
		return fmt.Errorf("the peer has more than %d requests out at once", maxRequests)
	case in.Type == rdmaproto.Done{}.Type(): // its lanes may close before Receive is called
		c.session.ExpectEnd()
	}
	c.inbox <- in
	return nil
}

func (c *control) EOF() error { return errors.New("the peer has ended the control lane's stream") }

// Printable makes a peer's text safe for a terminal or a log.
func Printable(text string) string {
	const limit = 2000
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text[:min(len(text), limit)])
}
