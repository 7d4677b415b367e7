package dest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const (
	// exitTime is how long a QEMU that has failed may take to exit.
	exitTime = 500 * time.Millisecond
	// completionTimeout is how long the source may take to complete after the destination.
	completionTimeout = 10 * time.Second
	// maxHandshake is more than QEMU's TLS handshake takes, and less than any guest.
	maxHandshake = 16 << 10
)

// loadFailed means that QEMU has given up, and so has not run the guest.
type loadFailed struct{ error }

func (m *Migration) loadFailure(cause error) error {
	m.state.Lock()
	defer m.state.Unlock()
	if m.hint != "" {
		return loadFailed{fmt.Errorf("the destination QEMU: %w: %s", cause, m.hint)}
	}
	return loadFailed{fmt.Errorf("the destination QEMU: %w; its log says more", cause)}
}

// watchMain passes the return path back, and learns from it how QEMU has fared.
func (m *Migration) watchMain(ctx context.Context, conn net.Conn, mute bool) error {
	var replies watch.ReturnPath
	managed := m.Target.Incoming != nil
	err := m.passReplies(ctx, 0, conn, func(data []byte) error {
		if mute {
			return nil
		}
		_, _ = replies.Write(data)
		reported, loaded := replies.Result()
		if !loaded && reported {
			return m.afterQMP(ctx, errors.New("it could not load the guest"))
		} else if !loaded {
			return nil
		}
		// With this word the source gives the guest up, unless a finish is to follow.
		if !managed {
			if err := m.memory.settle(); err != nil {
				return err
			}
		}
		return m.noteLoaded(!managed)
	})
	_, loaded := replies.Result()
	switch {
	case err != nil || loaded || mute && managed:
		return err
	case !mute:
		return m.afterQMP(ctx, errors.New("it has exited, or closed the migration"))
	case m.Target.Confirm != nil:
		err = m.Target.Confirm(ctx)
	default:
		return m.presumeLoaded(ctx)
	}
	if err != nil {
		return m.loadFailure(err)
	}
	return m.noteLoaded(true)
}

// presumeLoaded judges a QEMU that has closed its main channel where nothing else
// tells of it. If it has loaded the guest, it lives on and the source completes.
func (m *Migration) presumeLoaded(ctx context.Context) error {
	if err := notify.Sleep(ctx, exitTime); err != nil {
		return err
	} else if m.qemu() != 0 && !m.qemu().Alive() {
		return m.loadFailure(errors.New("it has exited"))
	} else if m.Tracker.Relayed.Load() < maxHandshake {
		return m.loadFailure(errors.New("it has closed the migration after the TLS handshake at the latest"))
	}
	err := m.noteLoaded(true)
	for waited := time.Duration(0); err == nil && !m.now().finished; err = notify.Sleep(ctx, exitTime) {
		if m.session.Broken() {
			waited = 0
		} else if waited += exitTime; waited > completionTimeout {
			return errors.New("the destination QEMU has closed the migration, and the source QEMU has not completed; the destination's log says why")
		}
	}
	return err
}

func (m *Migration) qemu() proc.PID {
	m.opening.Lock()
	defer m.opening.Unlock()
	return m.pid
}

// afterQMP gives QMP, which knows the cause, the first word on a failure.
func (m *Migration) afterQMP(ctx context.Context, cause error) error {
	if m.Target.Incoming != nil {
		_ = notify.Sleep(ctx, time.Second)
	}
	return m.loadFailure(cause)
}

func (m *Migration) watchByQMP(ctx context.Context) error {
	err := m.Target.Incoming.Wait(ctx, func() error {
		if !m.now().committed {
			return errEarly
		}
		m.state.Update(func() { m.postcopy = true })
		return m.release(ctx)
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return m.loadFailure(err)
	}
	return m.noteLoaded(true)
}

var errEarly = errors.New("the destination QEMU has the guest, although the peer has not given up access to its memory")

// noteLoaded takes one witness's word that QEMU has the guest. With QMP, the return
// path's is not final.
func (m *Migration) noteLoaded(final bool) error {
	if !m.now().committed {
		return errEarly
	}
	m.state.Update(func() { m.answered, m.loaded = true, m.loaded || final })
	return nil
}
