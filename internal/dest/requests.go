package dest

import (
	"context"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxRequests bounds the control messages that wait or are being handled.
const maxRequests = 64

var errTooManyRequests = fmt.Errorf("the peer has more than %d requests out at once", maxRequests)

// Handle implements [session.Handler].
func (m *Migration) Handle(in session.Incoming) {
	if in.Type == (rdmaproto.Done{}).Type() {
		m.session.ExpectEnd()
	}
	select {
	case m.inbox <- in:
	default:
		m.fail(errTooManyRequests)
	}
}

// dispatch handles notices in order, and requests side by side.
func (m *Migration) dispatch(ctx context.Context, in session.Incoming, busy chan struct{}) error {
	if in.ID == 0 {
		return m.handle(ctx, in)
	}
	select {
	case busy <- struct{}{}:
	default:
		return errTooManyRequests
	}
	m.group.Go(func() error {
		defer func() { <-busy }()
		return m.handle(ctx, in)
	})
	return nil
}

func answer[Request any](ctx context.Context, in session.Incoming, step func(context.Context, Request) (reply any, err error)) error {
	var request Request
	if err := in.Decode(&request); err != nil {
		return err
	}
	reply, err := step(ctx, request)
	if err != nil {
		return err
	}
	return in.Reply(ctx, reply)
}

func errOutOfTurn(message rdmaproto.Message) error {
	return fmt.Errorf("the peer sent %q out of turn", message.Type())
}
