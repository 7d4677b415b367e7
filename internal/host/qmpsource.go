package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// DefaultChannels returns the number of multifd channels that suits this host.
func DefaultChannels() int { return max(2, min(runtime.NumCPU()/2, 8)) }

// QMPSource is the [Outgoing] of a QEMU that the proxy drives.
type QMPSource struct {
	Monitored
	outgoing *qmp.Outgoing
	channels int
	// throttles means that QEMU syncs the dirty bitmap from a timer in its main loop,
	// which then waits for a migration thread that is stalled.
	throttles bool
	capped    bool // QEMU had a max-bandwidth at first
	status    atomic.Pointer[Status]
}

// NewQMPSource checks that QEMU can send its guest. channels is the number of multifd
// channels, 1 for none, or 0 for a default. The caller listens on the path.
func NewQMPSource(ctx context.Context, m Monitored, channels int) (*QMPSource, error) {
	s := &QMPSource{Monitored: m, channels: channels}
	s.status.Store(new(Status))
	var version struct{ QEMU struct{ Major, Minor int } }
	settings, err := m.Monitor.Settings(ctx)
	if err == nil {
		err = m.Monitor.Execute(ctx, "query-version", nil, &version)
	}
	if err == nil {
		s.outgoing, err = m.Monitor.Outgoing(ctx)
	}
	s.capped = settings.Parameters["max-bandwidth"] != 0.0
	s.throttles = settings.Capabilities["auto-converge"] && 100*version.QEMU.Major+version.QEMU.Minor >= 902
	return s, err
}

func (*QMPSource) Control() handover.Control { return handover.QMP }

func (s *QMPSource) Configure(ctx context.Context, address string, peer rdmaproto.Welcome) (qmp.Settings, error) {
	// With a return path, a lost reply makes the source resume. That is safe only
	// if the destination does not run the guest by itself.
	wishes := qmp.Wishes{Channels: s.channels, ReturnPath: peer.Held}
	wishes.TLSHostname, _, _ = net.SplitHostPort(address)
	if peer.Managed { // otherwise the destination QEMU cannot be made to match
		wishes.DefaultChannels = DefaultChannels()
	}
	if peer.OneChannel {
		s.Log.Warn("the destination QEMU can take only one channel; its proxy's log says why")
	}
	if peer.OneChannel || !s.Shared {
		wishes.Channels = 1
	}
	settings, err := s.outgoing.Configure(ctx, wishes)
	if err != nil {
		return settings, fmt.Errorf("configure the source QEMU: %w", err)
	}
	s.status.Store(&Status{Limits: s.outgoing.Limits()})
	if s.capped && s.outgoing.Limits().Bandwidth == 0 {
		s.Log.Info("lifted QEMU's default max-bandwidth of 128 MiB/s; to keep a cap, use --max-bandwidth")
	}
	return settings, nil
}

func (s *QMPSource) Follow(ctx context.Context, note Note) error {
	if err := s.start(ctx); err != nil {
		return fmt.Errorf("start the migration: %w", err)
	}
	if err := s.outgoing.Follow(ctx, func(p qmp.Progress) { s.report(p, note) }); err != nil {
		return fmt.Errorf("the source QEMU: %w", err)
	}
	note(handover.SourceCompleted)
	return nil
}

func (s *QMPSource) start(ctx context.Context) error {
	if s.Shared {
		return s.outgoing.Start(ctx, "unix:"+s.Path)
	}
	conn, err := intake.Dialer("unix", s.Path)(ctx)
	if err != nil {
		return err
	}
	uri, err := s.give(ctx, conn)
	if err != nil {
		return err
	}
	return s.outgoing.Start(ctx, uri)
}

func (s *QMPSource) report(p qmp.Progress, note Note) {
	s.status.Store(&Status{Progress: p, Limits: s.outgoing.Limits()})
	if p.Switchover {
		note(handover.GuestStopped)
	}
	if p.Postcopy {
		note(handover.PostcopyEntered)
	}
}

func (s *QMPSource) Status() Status {
	status := *s.status.Load()
	status.StoppedAt, status.Throttling = s.outgoing.StoppedAt(), s.throttles && status.Pass > 1
	return status
}

// Stopped goes by events, since QEMU may not answer during switchover.
func (s *QMPSource) Stopped(context.Context) bool {
	status := s.Status()
	return !status.StoppedAt.IsZero() && !status.Paused
}

func (s *QMPSource) Inspect(ctx context.Context, note Note) {
	p, err := s.outgoing.Progress(ctx)
	s.report(p, note)
	switch {
	case errors.Is(err, qmp.ErrClosed):
		note(handover.SourceDied)
	case err != nil || s.Stopped(ctx): // a stalled QEMU does not answer during switchover
		note(handover.GuestStopped)
	default:
		note(handover.GuestRuns)
	}
}

func (s *QMPSource) Settle(ctx context.Context, v handover.Verdict, note Note) handover.Event {
	const undoTimeout = 30 * time.Second
	if v.Owner == handover.AtDestination {
		return settled
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	switch err := s.outgoing.Undo(ctx, v.Owner == handover.AtSource); {
	case errors.Is(err, qmp.ErrPostcopy):
		note(handover.PostcopyEntered)
	case errors.Is(err, qmp.ErrClosed):
		note(handover.SourceDied)
	case err != nil:
		return handover.Event{Kind: handover.Unsettled, Cause: err}
	}
	return settled
}
