package dest

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// Receiver takes one migration.
type Receiver struct {
	Session session.Config
	// Host is asked when the source has come.
	Host    func() host.Incoming
	Probe   Prober
	Tracker *report.Tracker
	Log     *slog.Logger
}

// Run serves listener until one migration has ended, and closes it.
func (r Receiver) Run(ctx context.Context, listener net.Listener) error {
	var budget placement.Budget
	var taken atomic.Bool
	var result error
	server := session.Server{Config: func() session.Config { return r.Session }, Log: r.Log}
	server.Admit = func(_ context.Context, s *session.Destination) (session.Handler, error) {
		if s.Hello.Check {
			return NewCheck(s, &budget), nil
		}
		if taken.Swap(true) {
			return nil, errors.New("it is taking another migration already")
		}
		r.Tracker.Restart(s.Hello.ID, s.Hello.Host)
		m := New(s, Options{Host: r.Host(), Probe: r.Probe, Budget: &budget, Tracker: r.Tracker, Ended: func(err error) {
			result = err
			_ = listener.Close()
		}})
		if !m.traits.Held {
			r.Log.Warn("the destination QEMU has no -S, so nothing holds it back: a failure at the last moment could leave the guest running on both hosts")
		}
		return m, nil
	}
	defer context.AfterFunc(ctx, func() {
		if !taken.Swap(true) {
			result = context.Cause(ctx)
			_ = listener.Close()
		}
	})()
	server.Serve(ctx, listener)
	r.Tracker.End(result)
	return result
}

// ByQMP makes the receiver drive the QEMU behind a QMP socket, until release is called.
func (r *Receiver) ByQMP(ctx context.Context, socket string) (release func(), err error) {
	qemu, err := host.DialMonitor(ctx, socket, r.Log)
	if err != nil {
		return nil, err
	}
	incoming, err := host.NewQMPDestination(ctx, qemu)
	if err != nil {
		qemu.Close()
		return nil, err
	}
	r.Host = func() host.Incoming { return incoming }
	return qemu.Close, nil
}
