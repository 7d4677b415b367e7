package dest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// doneTimeout bounds the wait for the source's last word. It lets the source find a
// silent link and reconnect, since without the reply to finish it must exit with 3.
const doneTimeout = 10 * time.Second

func (m *Migration) seal(_ context.Context, request rdmaproto.Seal) (any, error) {
	if s := m.now(); request.Commit && request.Relay == "" && !s.mayPostcopy {
		m.session.SetSwitchover(true)
	}
	sealed, err := m.memory.seal(request.Relay)
	if err == nil && request.Commit {
		m.state.Update(func() { m.committed = true })
	}
	if request.Relay != "" {
		m.log.Info("all pages are relayed from here on", "reason", request.Relay)
	}
	return sealed, err
}

// finish waits for QEMU to have the guest, and lets it run.
func (m *Migration) finish(ctx context.Context, request rdmaproto.Finish) (any, error) {
	if !m.now().committed {
		return nil, errOutOfTurn(request)
	}
	m.state.Update(func() { m.paused = request.Paused })
	if err := m.state.Wait(ctx, func() bool { return m.loaded }); err != nil {
		return nil, err
	}
	if err := m.checkHeldGuest(); err != nil {
		return nil, err
	}
	if err := m.release(ctx); err != nil {
		return nil, err
	}
	m.state.Update(func() { m.finished = true })
	m.group.Go(func() error {
		_ = notify.Sleep(ctx, doneTimeout)
		return errDone
	})
	return nil, nil
}

// checkHeldGuest looks at a loaded guest once more, while the source can still take
// it back.
func (m *Migration) checkHeldGuest() error {
	if m.Target.Incoming == nil || m.now().postcopy {
		return nil
	}
	if pid := m.Target.PID; pid != 0 && !pid.Alive() {
		return m.loadFailure(errors.New("it has exited"))
	}
	return m.memory.settle()
}

// release runs the guest, once, if that is the proxy's to do.
// Once begun it is not interrupted, since that would leave the guest on neither host.
func (m *Migration) release(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	m.state.Lock()
	wanted := m.Target.Incoming != nil && !m.paused && !m.released && !m.stays
	m.released = m.released || wanted
	m.state.Unlock()
	if !wanted {
		return nil
	}
	if err := m.Target.Incoming.Resume(context.WithoutCancel(ctx)); err != nil {
		return fmt.Errorf("run the guest at the destination: %w", err)
	}
	return nil
}

func (m *Migration) done(_ context.Context, done rdmaproto.Done) (any, error) {
	if !m.now().finished {
		return nil, errOutOfTurn(done)
	}
	m.Tracker.Update(func(r *report.Report) { r.DowntimeMS = done.DowntimeMS })
	return nil, errDone
}
