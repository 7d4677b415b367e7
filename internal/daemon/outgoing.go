package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// way is how a QEMU's connection has come to the daemon, and where it goes on.
type way struct {
	peer string
	port *intake.Port
	// These are set if it was redirected: what QEMU has dialled, and the peer's daemon at that same address.
	dialled netip.AddrPort
	daemon  string
}

// reach returns the settings and the address for a session on that way.
func (s *settings) reach(by way) (session.Config, string, error) {
	peer, listed := s.peer(by.peer)
	if !listed {
		return session.Config{}, "", advice.With(fmt.Errorf("%s is no longer a peer", by.peer), "add it to peers, and reload")
	}
	return s.client(peer.Address), cmp.Or(by.daemon, peer.Address), nil
}

// take gives a connection to the migration of the QEMU that writes to it, and starts that migration
// at its main channel.
func (d *Daemon) take(ctx context.Context, by way, in intake.Channel) bool {
	if m := d.registry.outgoing(in.PID, by.peer); m != nil && m.outgoing.Listener == by.dialled && m.outgoing.Take(in) {
		return true
	}
	if in.Kind == stream.ChannelMultifd || in.Silent {
		return false
	}
	m, err := d.startOutgoing(ctx, by, in)
	if err != nil {
		d.refuse(m, err)
	}
	return err == nil
}

// startOutgoing returns the migration even with an error, so that it can be recorded.
func (d *Daemon) startOutgoing(ctx context.Context, by way, in intake.Channel) (*live, error) {
	s := d.settings.Load()
	t := d.claim(in.PID)
	var domain platform.Guest
	err := fmt.Errorf("the input is not a QEMU migration stream: it begins with %q", in.Head)
	if in.Kind != stream.ChannelUnknown {
		domain, err = d.platform.Outgoing(ctx, in.PID)
	}
	m := d.newLive(t, report.NewID(), report.Source, by.peer, domain)
	config, address, unlisted := s.reach(by)
	if err = cmp.Or(err, unlisted); err != nil {
		return m, err
	}
	m.waiting = true
	m.outgoing = source.New(source.Options{
		Session: config, Peer: address, Tracker: m.tracker, Log: d.log.With("domain", domain.Name),
		Host: d.platform.Source(domain, d.transfers.stageOf(t)), MaxDowntime: s.MaxDowntime,
		GuestUUID: domain.ID, Port: by.port, Listener: by.dialled,
		InTurn: func(ctx context.Context, dial func() error) error { return d.inTurn(ctx, m, domain, dial) },
	})
	ctx, m.abort = context.WithCancelCause(d.migrations)
	if earlier := d.registry.outgoing(in.PID, by.peer); earlier != nil {
		earlier.abort(errors.New("QEMU has given up this attempt, and begun another"))
	}
	if err := d.registry.add(m, s.MaxMigrations); err != nil {
		m.abort(nil)
		return m, err
	}
	m.outgoing.Take(in)
	if t != nil && d.platform.HasJobs() {
		d.workers.Go(func() { endWithJob(ctx, m, t) })
	}
	d.workers.Go(func() {
		defer m.abort(nil)
		result := m.outgoing.Run(ctx)
		if result == nil && d.platform.HasJobs() {
			m.setDowntime(askDowntime(d.migrations, config, address, m.tracker.Report().ID))
		}
		d.record(m, result)
	})
	return m, nil
}

// askDowntime asks the destination. A domain that was not defined here is gone by now, and libvirt's figures with it.
func askDowntime(ctx context.Context, config session.Config, address, id string) *int64 {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		answer, _ := ask(ctx, config, address, rdmaproto.Hello{ID: id}) // a peer that has stopped must not keep the migration listed
		if !answer.Busy || notify.Sleep(ctx, retryTime) != nil {
			return answer.DowntimeMS
		}
	}
}
