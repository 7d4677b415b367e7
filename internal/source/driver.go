package source

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Driver is a source QEMU that the proxy controls by QMP.
type Driver struct {
	Outgoing *qmp.Outgoing
	PID      proc.PID
	// URI leads QEMU to the listener that feeds Take.
	URI string
	// Channels is the number of multifd channels, 1 for none, or 0 for a default.
	Channels int
}

// DefaultChannels returns the number of multifd channels that suits this host.
func DefaultChannels() int { return max(2, min(runtime.NumCPU()/2, 8)) }

// drive sets up both QEMUs and starts the source's. It returns their settings, and
// a function that waits for the source to complete.
func (m *Migration) drive(ctx context.Context) (request rdmaproto.Prepare, completed func(context.Context) error, err error) {
	d, peer := m.Driver, m.session.Welcome
	// With a return path, a lost reply makes the source resume. That is safe only
	// if the destination does not run the guest by itself.
	wishes := qmp.Wishes{Channels: d.Channels, ReturnPath: peer.Held}
	wishes.TLSHostname, _, _ = net.SplitHostPort(m.Peer)
	if peer.Managed { // otherwise the destination QEMU cannot be made to match
		wishes.DefaultChannels = DefaultChannels()
	}
	settings, err := d.Outgoing.Configure(ctx, wishes)
	if err != nil {
		return request, nil, fmt.Errorf("configure the source QEMU: %w", err)
	}
	request = rdmaproto.Prepare{Capabilities: settings.Capabilities, Parameters: settings.Parameters}
	m.progress.update(func(s *standing) { s.mayPostcopy = settings.Capabilities["postcopy-ram"] })
	if err := m.prepare(ctx, request); err != nil {
		return request, nil, err
	}
	if err := d.Outgoing.Start(ctx, d.URI); err != nil {
		return request, nil, fmt.Errorf("start the migration: %w", err)
	}

	var done bool // guarded by state
	m.group.Go(func() error {
		err := d.Outgoing.Follow(ctx, func(p qmp.Progress) { m.progress.update(func(s *standing) { s.qemu = p }) })
		if err != nil && ctx.Err() == nil {
			return fmt.Errorf("the source QEMU: %w", err)
		}
		m.state.Update(func() { done = err == nil })
		return err
	})
	return request, func(ctx context.Context) error { return m.state.Wait(ctx, func() bool { return done }) }, nil
}

// stoppedByQMP goes by events, since QEMU may not answer during switchover.
func (m *Migration) stoppedByQMP(context.Context) bool {
	return !m.Driver.Outgoing.StoppedAt().IsZero() && !m.progress.now().qemu.Paused
}

func (d *Driver) downtime() *int64 {
	if stopped := d.Outgoing.StoppedAt(); !stopped.IsZero() {
		return new(time.Since(stopped).Milliseconds())
	}
	return nil
}

// explain gives QEMU a moment to say why its stream was cut.
func (m *Migration) explain(ctx context.Context, err error) error {
	if err = explainCut(err); errors.Is(err, errCut) && m.Driver != nil {
		_ = notify.Sleep(ctx, time.Second)
	}
	return err
}
