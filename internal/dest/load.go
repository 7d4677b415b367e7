package dest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// followLoad reports what whoever controls QEMU says of the load.
func (m *Migration) followLoad(ctx context.Context) error {
	if err := m.Host.Follow(ctx, m.note); err != nil && ctx.Err() == nil {
		m.loadFailed(err)
	}
	return nil
}

func (m *Migration) note(kind handover.Kind) error { return m.loop.Send(handover.Event{Kind: kind}) }

// loadFailed reports that QEMU has given up, and so has not run the guest.
func (m *Migration) loadFailed(cause error) {
	m.state.Lock()
	hint := m.hint
	m.state.Unlock()
	if hint == "" {
		cause = fmt.Errorf("the destination QEMU: %w; its log says more", cause)
	} else {
		cause = fmt.Errorf("the destination QEMU: %w: %s", cause, hint)
	}
	_ = m.loop.Send(handover.Event{Kind: handover.LoadFailed, Cause: cause})
}

var errRefused = errors.New("it could not load the guest")

// watchMain passes the return path back, and reports what it says of the load.
func (m *Migration) watchMain(ctx context.Context, unreadable bool) error {
	if unreadable {
		return m.watchUnreadable(ctx)
	}
	var path watch.ReturnPath
	_, err := m.passReplies(ctx, 0, func(data []byte) error { return m.readReplies(&path, data) })
	if _, loaded := path.Result(); loaded || err != nil && !errors.Is(err, errRefused) {
		return err
	}
	if err == nil {
		err = errors.New("it has exited, or closed the migration")
	}
	if m.traits.Control == handover.QMP { // its account is better, and is on its way
		_ = notify.Sleep(ctx, time.Second)
	}
	if ctx.Err() == nil {
		m.loadFailed(err)
	}
	return nil
}

func (m *Migration) readReplies(path *watch.ReturnPath, data []byte) error {
	_, _ = path.Write(data)
	m.state.Update(func() {
		for path.Answered(watch.FencePing + m.fences) {
			m.fences++
		}
	})
	reported, loaded := path.Result()
	switch {
	case !reported:
		return nil
	case !loaded:
		return errRefused
	case m.traits.Control != handover.QMP:
		// Once the source QEMU reads this reply, nobody will give it the guest back.
		if err := m.memory.settle(); err != nil {
			return err
		}
	}
	return m.note(handover.LoadAcknowledged)
}

// watchUnreadable has only the end of the channel to go by, unless QEMU can be asked.
func (m *Migration) watchUnreadable(ctx context.Context) error {
	reset, err := m.passReplies(ctx, 0, nil)
	if err != nil || m.traits.Control == handover.QMP {
		return err
	}
	if err := m.Host.Confirm(ctx, m.process, m.Tracker.Relayed.Load()); ctx.Err() != nil {
		return nil
	} else if err != nil {
		m.loadFailed(err)
		return nil
	}
	if m.traits.Control != handover.Bare {
		return m.note(handover.LoadCompleted)
	} else if reset {
		return errors.New("the destination QEMU has closed the migration with some of it unread; its log says why")
	} else if err := m.note(handover.LoadCompleted); err != nil {
		return err
	}
	return m.awaitSource(ctx)
}

// awaitSource fails if the source QEMU does not bear out a load that is only presumed.
func (m *Migration) awaitSource(ctx context.Context) error {
	const interval, limit = 500 * time.Millisecond, 10 * time.Second
	for waited := time.Duration(0); waited <= limit; waited += interval {
		if notify.Sleep(ctx, interval) != nil || m.loop.Is((*handover.Destination).Finished) {
			return nil
		} else if m.session.Broken() {
			waited = 0
		}
	}
	return errors.New("the destination QEMU has closed the migration, and the source QEMU has not completed; the destination's log says why")
}

// limitLoad fails if a QEMU that has shown no sign of loading does not get to the end of a
// stream that it has been given in full. It reads nothing until all channels have connected,
// and a source that fails early omits some.
func (m *Migration) limitLoad(ctx context.Context) error {
	const limit = time.Minute
	m.state.Lock()
	err := m.state.Await(ctx, func() bool { return m.fences > 0 || m.channels[0].ended })
	loads := m.fences > 0
	m.state.Unlock()
	if err != nil || loads || notify.Sleep(ctx, limit) != nil || m.loop.Is((*handover.Destination).Loaded) {
		return nil
	}
	return fmt.Errorf("the destination QEMU has not loaded the guest within %v of the stream's end; it may be waiting for a channel that the source QEMU never opened", limit)
}
