package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// way is how a QEMU's connection has come to the daemon.
type way struct {
	peer string
	port *intake.Port
	// dialled is valid if it was redirected.
	dialled netip.AddrPort
}

// take gives a connection to the migration of the QEMU that writes to it, and starts that migration
// at its main channel. If it cannot be started, take returns it with the cause.
func (d *Daemon) take(ctx context.Context, by way, in intake.Channel) (taken bool, refused *live, err error) {
	if m := d.registry.outgoing(in.PID, by.peer); m != nil && m.outgoing.Listener == by.dialled && m.outgoing.Take(in) {
		return true, nil, nil
	}
	if in.Kind == stream.ChannelMultifd || in.Silent {
		return false, nil, nil
	}
	refused, err = d.startOutgoing(ctx, by, in)
	return err == nil, refused, err
}

func (d *Daemon) startOutgoing(ctx context.Context, by way, in intake.Channel) (*live, error) {
	s := d.settings.Load()
	var domain virt.Domain
	err := fmt.Errorf("the input is not a QEMU migration stream: it begins with %q", in.Head)
	if in.Kind != stream.ChannelUnknown {
		domain, err = s.domainOf(ctx, in.PID)
	}
	m := newLive(report.NewID(), report.Source, by.peer, domain)
	peer, listed := s.peer(by.peer)
	if err != nil {
		return m, err
	} else if !listed {
		return m, fmt.Errorf("%s is no longer a peer", by.peer)
	}
	m.outgoing = source.New(source.Options{
		Session: s.client(peer.Address), Peer: peer.Address, Tracker: m.tracker, Log: d.log.With("domain", domain.Name),
		Host: &host.LibvirtSource{Libvirt: s.libvirt, Domain: domain}, GuestUUID: domain.UUID, Port: by.port, Listener: by.dialled,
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
	d.workers.Go(func() {
		defer m.abort(nil)
		result := m.outgoing.Run(ctx)
		if result == nil {
			d.askDowntime(s, peer, m)
		}
		d.record(m, result)
	})
	return m, nil
}

// askDowntime gets the downtime from the destination. A domain that was not defined here is gone
// by now, and libvirt's figures with it.
func (d *Daemon) askDowntime(s *settings, peer config.Peer, m *live) {
	answer, _ := s.ask(d.migrations, peer, rdmaproto.Hello{ID: m.tracker.Report().ID})
	m.setDowntime(answer.DowntimeMS)
}

// domainOf proves that the writer is the domain that it claims to be. Otherwise a
// QEMU that has been broken into could feed another guest's incoming migration.
func (s *settings) domainOf(ctx context.Context, pid proc.PID) (virt.Domain, error) {
	domain, err := s.libvirt.DomainOf(ctx, pid)
	if errors.Is(err, virt.ErrNoDomain) {
		return domain, fmt.Errorf("process %d is not a domain of this host's libvirt, by the pid files in %s; for other QEMUs, use qrdma-proxy send", pid, s.LibvirtRunDir)
	}
	return domain, err
}
