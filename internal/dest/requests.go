package dest

import (
	"context"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// serve handles notices in order, and requests side by side.
func (m *Migration) serve(ctx context.Context) error {
	for {
		switch in, err := m.session.Receive(ctx); {
		case err != nil:
			return err
		case in.ID == 0:
			m.loop.Fail(m.handle(ctx, in))
		default:
			m.spawn(func(ctx context.Context) error { return m.handle(ctx, in) })
		}
	}
}

// handle lists the steps of a migration, in their order.
func (m *Migration) handle(ctx context.Context, in session.Incoming) error {
	switch in.Type {
	case rdmaproto.Prepare{}.Type():
		return answer(ctx, in, m.prepare)
	case rdmaproto.Open{}.Type():
		return answer(ctx, in, m.open)
	case rdmaproto.Blocks{}.Type():
		return answer(ctx, in, m.agree)
	case rdmaproto.Register{}.Type():
		return answer(ctx, in, m.memory.register)
	case rdmaproto.Progress{}.Type():
		return answer(ctx, in, m.noteProgress)
	case rdmaproto.Seal{}.Type():
		return answer(ctx, in, m.seal)
	case rdmaproto.Arrival{}.Type():
		return answer(ctx, in, m.confirmArrival)
	case rdmaproto.Finish{}.Type():
		return answer(ctx, in, m.finish)
	case rdmaproto.Done{}.Type():
		return answer(ctx, in, m.done)
	}
	return in.Unexpected()
}

func answer[Request any](ctx context.Context, in session.Incoming, step func(context.Context, Request) (reply any, err error)) error {
	var request Request
	if err := in.Decode(&request); err != nil {
		return err
	}
	reply, err := step(ctx, request)
	if errors.Is(err, handover.ErrOutOfTurn) {
		return fmt.Errorf("the peer sent %q %w", in.Type, err)
	} else if err != nil {
		return err
	}
	return in.Reply(ctx, reply)
}

func (m *Migration) noteProgress(_ context.Context, p rdmaproto.Progress) (any, error) {
	m.setSwitchover(p.Switchover)
	m.Tracker.Update(func(r *report.Report) { r.Pass, r.DirtyRate = p.Pass, p.DirtyRate })
	if p.Outlook != nil {
		m.Tracker.SetOutlook(*p.Outlook)
	}
	if !p.Postcopy {
		return nil, nil
	}
	return nil, m.loop.Send(handover.Event{Kind: handover.PostcopyEntered, Paused: p.Paused})
}

func (m *Migration) seal(ctx context.Context, request rdmaproto.Seal) (any, error) {
	if request.Postcopy {
		m.loop.Note(handover.PostcopyOffered)
	}
	if request.Commit && request.Relay == "" && !m.loop.Is((*handover.Destination).MayPostcopy) {
		m.session.SetSwitchover(true)
	}
	sealed, err := m.memory.seal(ctx, request)
	if err != nil {
		return nil, err
	}
	if request.Relay != "" {
		m.log.Info("all pages are relayed from here on", "reason", request.Relay)
		m.loop.Note(handover.PagesRelayed)
	}
	if request.Commit {
		m.loop.Note(handover.Sealed)
	}
	return sealed, nil
}

// finish is answered once QEMU has the guest and, if that is the proxy's to see to, runs it.
func (m *Migration) finish(ctx context.Context, request rdmaproto.Finish) (any, error) {
	if err := m.loop.Send(handover.Event{Kind: handover.FinishAsked, Paused: request.Paused}); err != nil {
		return nil, err
	}
	return nil, m.loop.Await(ctx, (*handover.Destination).Finished)
}

func (m *Migration) done(_ context.Context, done rdmaproto.Done) (any, error) {
	m.Tracker.Update(func(r *report.Report) { r.DowntimeMS = done.DowntimeMS })
	return nil, m.loop.Send(handover.Event{Kind: handover.DoneHeard})
}
