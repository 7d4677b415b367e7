package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// admit ties a session to the domain that it names. That must be waiting for a migration, on this
// host's own socket path or on one of libvirt's migration ports. A peer chooses nothing else.
func (d *Daemon) admit(ctx context.Context, peer *session.Destination) (session.Handler, error) {
	s := d.settings.Load()
	switch {
	case peer.Hello.Check && d.registry.isDraining():
		return nil, errDraining
	case peer.Hello.Check:
		return dest.NewCheck(peer, &d.budget), nil
	case peer.Hello.Disks:
		return d.admitDisk(ctx, s, peer)
	}
	domain, err := s.waitingDomain(ctx, peer.Hello.GuestUUID)
	m := newLive(peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	door := door{close: func() {}}
	if err == nil {
		err = s.findDoor(ctx, &door, domain, peer.Hello.Listener)
	}
	if err == nil {
		err = d.registry.add(m, s.MaxMigrations)
	}
	if err != nil {
		door.close()
		d.refuse(m, err)
		return nil, err
	}
	qemu := &host.LibvirtDestination{Libvirt: s.libvirt, Domain: domain, Log: d.log, Go: d.workers.Go}
	qemu.Connect = door.dial
	return dest.New(peer, dest.Options{Host: qemu, Vet: door.vet, Budget: &d.budget, Tracker: m.tracker, Ended: func(result error) {
		door.close()
		if result == nil {
			m.setDowntime(s.libvirt.ArrivalDowntime(d.migrations, domain))
		}
		d.record(m, result)
	}}), nil
}

func (s *settings) waitingDomain(ctx context.Context, uuid string) (virt.Domain, error) {
	domain, err := s.libvirt.Domain(ctx, uuid)
	if err != nil {
		return domain, fmt.Errorf("domain %q on %s: %w", uuid, s.Name, err)
	}
	if domain.Phase == virt.Settled {
		return domain, s.notWaiting(domain)
	}
	return domain, nil
}

func (s *settings) notWaiting(domain virt.Domain) error {
	return fmt.Errorf("domain %q on %s is not waiting for a migration", domain.Name, s.Name)
}

// door is where a QEMU waits for its guest.
type door struct {
	dial  func(context.Context) (net.Conn, error)
	vet   func() error
	close func()
}

var errBypassed = errors.New("one of the migration's connections has gone past the daemons")

// findDoor takes the address that the source QEMU has dialled, which is not valid for a unix socket.
func (s *settings) findDoor(ctx context.Context, found *door, domain virt.Domain, dialled netip.AddrPort) error {
	if dialled.IsValid() {
		listener, err := s.tcpListener(ctx, domain, dialled)
		if err != nil {
			return err
		} else if listener.Disks {
			return fmt.Errorf("port %d of domain %q is its NBD server", dialled.Port(), domain.Name)
		}
		found.dial, found.vet = listener.Dial, func() error {
			if listener.Bypassed() { // QEMU would load that channel's pages in no order with those that are placed
				return fmt.Errorf("%w, as can happen while a daemon starts or the rule set is flushed; migrate again", errBypassed)
			}
			return nil
		}
		return nil
	}
	var paths []string
	for _, name := range s.OwnNames {
		paths = append(paths, SocketPath(s.Config, name))
	}
	listener, err := virt.FindListener(domain.PID, paths)
	if errors.Is(err, virt.ErrNotListening) {
		err = fmt.Errorf("%w on %s; the source must know this host by that name, and have the same socket-dir", err, paths[0])
	}
	if err != nil {
		return fmt.Errorf("domain %q on %s: %w", domain.Name, s.Name, err)
	}
	found.dial, found.close = listener.Dial, listener.Close
	return nil
}

func (s *settings) checkPort(dialled netip.AddrPort) error {
	if !s.RedirectPorts.Has(dialled.Port()) {
		return fmt.Errorf("port %d is not in the redirect-ports of %s (%v); give both hosts libvirt's range", dialled.Port(), s.Name, s.RedirectPorts)
	}
	return nil
}

func (s *settings) tcpListener(ctx context.Context, domain virt.Domain, dialled netip.AddrPort) (*virt.TCPListener, error) {
	if err := s.checkPort(dialled); err != nil {
		return nil, err
	}
	listener, err := s.libvirt.FindTCPListener(ctx, domain, dialled)
	if err != nil {
		return nil, fmt.Errorf("domain %q on %s, at %v: %w", domain.Name, s.Name, dialled, err)
	}
	return listener, nil
}
