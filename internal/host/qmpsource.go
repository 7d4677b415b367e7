package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// QMPSource is the [Outgoing] of a QEMU that the proxy drives.
type QMPSource struct {
	Monitored
	outgoing *qmp.Outgoing
	channels int
	// throttles means that QEMU syncs the dirty bitmap from a timer in its main loop,
	// which then waits for a migration thread that is stalled.
	throttles    bool
	capped       bool // QEMU had a max-bandwidth at first
	capabilities map[string]bool
	status       atomic.Pointer[Status]
	// ownDowntime is the limit that RaiseDowntime has last set, and usersDowntime the last that it has found and not set.
	ownDowntime, usersDowntime time.Duration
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
	if own, _ := settings.Parameters["multifd-channels"].(float64); channels == 0 && settings.Capabilities["multifd"] && own > maxChannels {
		s.channels = int(own)
	}
	s.capabilities = settings.Capabilities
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
		wishes.Channels, wishes.DefaultChannels = CapChannels(s.channels, s.Log), DefaultChannels()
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
	status.AutoConverge, status.MayPostcopy = s.capabilities["auto-converge"], s.capabilities["postcopy-ram"]
	return status
}

func (s *QMPSource) RaiseDowntime(ctx context.Context, limit time.Duration) (bool, error) {
	now, err := s.downtime(ctx)
	if err != nil || now >= limit {
		return false, err
	}
	if now != s.ownDowntime {
		s.usersDowntime = now
	}
	s.ownDowntime = limit // first, since a command that is cut short may still run
	err = s.setDowntime(ctx, limit)
	return err == nil, err
}

// restoreDowntime leaves a limit that the user has set since.
func (s *QMPSource) restoreDowntime(ctx context.Context) error {
	if s.ownDowntime == 0 {
		return nil
	}
	if now, err := s.downtime(ctx); err != nil || now != s.ownDowntime {
		return err
	}
	return s.setDowntime(ctx, s.usersDowntime)
}

func (s *QMPSource) downtime(ctx context.Context) (time.Duration, error) {
	var parameters struct {
		MS int64 `json:"downtime-limit"`
	}
	err := s.Monitor.Execute(ctx, "query-migrate-parameters", nil, &parameters)
	return time.Duration(parameters.MS) * time.Millisecond, err
}

func (s *QMPSource) setDowntime(ctx context.Context, limit time.Duration) error {
	return s.Monitor.Execute(ctx, "migrate-set-parameters", map[string]int64{"downtime-limit": limit.Milliseconds()}, nil)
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
	err := s.outgoing.Undo(ctx, v.Owner == handover.AtSource)
	if err == nil {
		err = s.restoreDowntime(ctx)
	}
	switch {
	case errors.Is(err, qmp.ErrPostcopy):
		note(handover.PostcopyEntered)
	case errors.Is(err, qmp.ErrClosed):
		note(handover.SourceDied)
	case err != nil:
		return handover.Event{Kind: handover.Unsettled, Cause: err}
	}
	return settled
}
