package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// admit ties a session to the domain that it names. That must be waiting for a migration, on this
// host's own socket path or on a port that libvirt has opened for it. A peer chooses nothing else.
func (d *Daemon) admit(ctx context.Context, peer *session.Destination) (session.Handler, error) {
	s := d.settings.Load()
	switch {
	case peer.Hello.Check && d.registry.isDraining():
		return nil, errDraining
	case peer.Hello.Check:
		return dest.NewCheck(peer, &d.budget), nil
	}
	domain, err := s.waitingDomain(ctx, peer.Hello.GuestUUID)
	peer.Log = peer.Log.With("domain", domain.Name)
	if peer.Hello.Disks {
		return d.admitDisk(ctx, s, peer, domain, err)
	}
	m := d.newLive(d.find(domain.PID), peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	var door door
	if err == nil {
		door, err = s.findDoor(ctx, domain, peer.Hello)
	}
	if err != nil {
		d.refuse(m, err)
		return nil, err
	}
	if err := d.admitMemory(ctx, s, m, domain, peer); err != nil {
		door.Close()
		if !errors.Is(err, session.ErrBusy) { // the source tries again
			d.refuse(m, err)
		}
		return nil, err
	}
	qemu := &host.LibvirtDestination{Libvirt: s.libvirt, Domain: domain, Log: d.log, Go: d.workers.Go}
	qemu.Connect = door.Dial
	vet := func() error { return s.vet(d.migrations, domain) }
	return dest.New(peer, dest.Options{Host: qemu, Vet: vet, Budget: &d.budget, Tracker: m.tracker, Ended: func(result error) {
		door.Close()
		if result == nil {
			m.setDowntime(s.libvirt.ArrivalDowntime(d.migrations, domain))
		}
		d.record(m, result)
	}}), nil
}

var errDisksInClear = advice.With(errors.New("its disks are being copied in the clear, past the daemons"),
	"set redirect: true on both hosts, or give virsh --disks-uri unix:///run/qrdma/PEER/disks")

// admitMemory looks at the disks first. Their connections stay open until the guest has moved.
func (d *Daemon) admitMemory(ctx context.Context, s *settings, m *live, domain virt.Domain, peer *session.Destination) error {
	stage := d.transfers.stageOf(d.claim(domain.PID))
	if stage.CopiesDisks && !stage.TLS {
		bypasses, err := s.libvirt.Bypasses(ctx, domain)
		if err != nil {
			return err
		}
		m.tracker.DisksInClear.Store(slices.ContainsFunc(bypasses, func(b virt.Bypass) bool { return b.Disks }))
	}
	if m.tracker.DisksInClear.Load() && (s.RequireEncryption || peer.Hello.Encrypt) {
		return errDisksInClear
	}
	if err := d.refusesGuest(s, m.transfer); err != nil && !m.recovers {
		return err
	}
	return d.registry.add(m, s.MaxMigrations)
}

var errBypassed = advice.With(errors.New("one of the migration's connections has gone past the daemons, as can happen while one starts"), "migrate again")

// vet fails a migration of which QEMU has a channel from elsewhere. It would load that channel's
// pages in no order with those that are placed.
func (s *settings) vet(ctx context.Context, domain virt.Domain) error {
	bypasses, err := s.libvirt.Bypasses(ctx, domain)
	if slices.ContainsFunc(bypasses, func(b virt.Bypass) bool { return !b.Disks }) {
		return errBypassed
	}
	return err
}

func (s *settings) waitingDomain(ctx context.Context, uuid string) (virt.Domain, error) {
	domain, err := s.libvirt.Domain(ctx, uuid)
	if err != nil {
		return domain, fmt.Errorf("domain %q on %s: %w", uuid, s.Name, err)
	}
	if domain.Phase == virt.Settled {
		return domain, fmt.Errorf("domain %q on %s is not waiting for a migration", domain.Name, s.Name)
	}
	return domain, nil
}

// door is where a QEMU waits for its guest, or for its disks.
type door interface {
	Dial(context.Context) (net.Conn, error)
	Close()
}

// findDoor goes by the address that the source QEMU has dialled, which is not valid for a unix socket.
func (s *settings) findDoor(ctx context.Context, domain virt.Domain, hello rdmaproto.Hello) (door, error) {
	if !hello.Listener.IsValid() {
		if hello.Disks {
			return s.unixListener(domain, DisksPath)
		}
		return s.unixListener(domain, SocketPath)
	}
	listener, err := s.tcpListener(ctx, domain, hello.Listener)
	switch {
	case err != nil:
		return nil, err
	case listener.Disks && !hello.Disks:
		return nil, fmt.Errorf("port %d of domain %q is its NBD server", hello.Listener.Port(), domain.Name)
	case !listener.Disks && hello.Disks:
		return nil, fmt.Errorf("port %d of domain %q is not its NBD server", hello.Listener.Port(), domain.Name)
	}
	return listener, nil
}

func (s *settings) unixListener(domain virt.Domain, path func(*config.Config, string) string) (door, error) {
	var paths []string
	for _, name := range s.OwnNames {
		paths = append(paths, path(s.Config, name))
	}
	listener, err := virt.FindListener(domain.PID, paths)
	if errors.Is(err, virt.ErrNotListening) {
		err = fmt.Errorf("%w on %s; the source must know this host by that name, and have the same socket-dir", err, paths[0])
	}
	if err != nil {
		return nil, fmt.Errorf("domain %q on %s: %w", domain.Name, s.Name, err)
	}
	return listener, nil
}

func (s *settings) tcpListener(ctx context.Context, domain virt.Domain, dialled netip.AddrPort) (*virt.TCPListener, error) {
	listeners, err := s.libvirt.TCPListeners(ctx, domain)
	i := slices.IndexFunc(listeners, func(l *virt.TCPListener) bool { return l.Takes(dialled) })
	switch {
	case err != nil:
	case i < 0:
		err = virt.ErrNotListening
	case listeners[i].Doubtful && !s.RedirectPorts.Has(dialled.Port()):
		err = advice.With(errors.New("the port may be that of one of its own QEMU options"), "migrate it by a port in %v", s.RedirectPorts)
	default:
		return listeners[i], nil
	}
	return nil, fmt.Errorf("domain %q on %s, at %v: %w", domain.Name, s.Name, dialled, err)
}
