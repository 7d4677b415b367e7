package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/stream"
)

// take gives a connection to the migration of the QEMU that writes to it, and
// starts that migration at its main channel.
func (d *Daemon) take(ctx context.Context, peer string, port *intake.Port, in intake.Channel) bool {
	if m := d.registry.outgoing(in.PID, peer); m != nil && m.outgoing.Take(in) {
		return true
	}
	return in.Kind != stream.ChannelMultifd && !in.Silent && d.startOutgoing(ctx, peer, port, in)
}

func (d *Daemon) startOutgoing(ctx context.Context, name string, port *intake.Port, in intake.Channel) bool {
	s := d.settings.Load()
	domain, err := s.domainOf(ctx, in)
	m := newLive(report.NewID(), report.Source, name, domain)
	peer, missing := s.PeerNamed(name)
	if err = errors.Join(err, missing); err == nil {
		m.outgoing = source.New(source.Options{
			Session: s.client(peer.Address), Peer: peer.Address, Tracker: m.tracker, Log: d.log.With("domain", domain.Name),
			Host: &host.LibvirtSource{Libvirt: s.libvirt, Domain: domain}, Port: port,
		})
		m.outgoing.Take(in)
		ctx, m.abort = context.WithCancelCause(d.migrations)
		if earlier := d.registry.outgoing(in.PID, name); earlier != nil {
			earlier.abort(errors.New("QEMU has given up this attempt, and begun another"))
		}
		if err = d.registry.add(m, s.MaxMigrations); err != nil {
			m.abort(nil)
		}
	}
	if err != nil {
		d.refuse(m, err)
		return false
	}
	d.workers.Go(func() {
		defer m.abort(nil)
		d.record(m, m.outgoing.Run(ctx))
	})
	return true
}

// domainOf proves that the writer is the domain that it claims to be. Otherwise a
// QEMU that has been broken into could feed another guest's incoming migration.
func (s *settings) domainOf(ctx context.Context, in intake.Channel) (virt.Domain, error) {
	if in.Kind == stream.ChannelUnknown {
		return virt.Domain{}, fmt.Errorf("the input is not a QEMU migration stream: it begins with %q", in.Head)
	}
	domain, err := s.libvirt.Domain(ctx, in.PID.UUID())
	if errors.Is(err, virt.ErrNoDomain) || err == nil && domain.PID != in.PID {
		return virt.Domain{}, fmt.Errorf("process %d is not a domain of this host's libvirt; for other QEMUs, use qrdma-proxy send", in.PID)
	}
	return domain, err
}
