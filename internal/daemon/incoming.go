package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// admit ties a session to the domain that it names. A peer chooses nothing else:
// the domain must be waiting for a migration, on this host's own socket path.
func (d *Daemon) admit(ctx context.Context, peer *session.Destination) (session.Handler, error) {
	if peer.Hello.Check && d.registry.isDraining() {
		return nil, errDraining
	} else if peer.Hello.Check {
		return dest.NewCheck(peer, &d.budget), nil
	}
	s, uuid := d.settings.Load(), peer.Hello.GuestUUID
	domain, listener, err := s.waitingDomain(ctx, uuid)
	m := newLive(peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	if err == nil {
		if err = d.registry.add(m, s.MaxMigrations); err != nil {
			listener.Close()
		}
	}
	if err != nil {
		d.refuse(m, err)
		return nil, err
	}
	qemu := &host.LibvirtDestination{Libvirt: s.libvirt, Domain: domain, Log: d.log, Go: d.workers.Go}
	qemu.Connect = listener.Dial
	return dest.New(peer, dest.Options{Host: qemu, Budget: &d.budget, Tracker: m.tracker, Ended: func(result error) {
		listener.Close()
		d.record(m, result)
	}}), nil
}

func (s *settings) waitingDomain(ctx context.Context, uuid string) (virt.Domain, *virt.Listener, error) {
	domain, err := s.libvirt.Domain(ctx, uuid)
	if err != nil {
		return domain, nil, fmt.Errorf("domain %q on %s: %w", uuid, s.Name, err)
	}
	if domain.Phase == virt.Settled {
		return domain, nil, fmt.Errorf("domain %q on %s is not waiting for a migration", domain.Name, s.Name)
	}
	var paths []string
	for _, name := range s.ownNames() {
		paths = append(paths, SocketPath(s.Config, name))
	}
	listener, err := virt.FindListener(domain.PID, paths)
	if errors.Is(err, virt.ErrNotListening) {
		err = fmt.Errorf("%w on %s; the source must know this host by that name, and have the same socket-dir", err, paths[0])
	}
	if err != nil {
		return domain, nil, fmt.Errorf("domain %q on %s: %w", domain.Name, s.Name, err)
	}
	return domain, listener, nil
}
