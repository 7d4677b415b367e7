package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// admit ties a session to the domain that it names. That must be waiting for a migration, on this
// host's own socket path or on a port that its QEMU has opened for it. A peer chooses nothing else.
func (d *Daemon) admit(ctx context.Context, peer *session.Destination) (session.Handler, error) {
	s := d.settings.Load()
	switch {
	case peer.Hello.Check && d.registry.isDraining():
		return nil, errDraining
	case peer.Hello.Check:
		return dest.NewCheck(peer, &d.budget), nil
	}
	domain, err := d.platform.Incoming(ctx, peer.Hello.GuestUUID, peer.Hello.Listener)
	peer.Log = peer.Log.With("domain", domain.Name)
	if peer.Hello.Disks {
		return d.admitDisk(ctx, s, peer, domain, err)
	}
	m := d.newLive(d.find(domain.PID), peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	var door door
	if err == nil {
		door, err = d.findDoor(ctx, domain, peer.Hello)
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
	qemu, vet := d.platform.Destination(domain, door.Dial), func() error { return d.vet(d.migrations, domain) }
	return dest.New(peer, dest.Options{Host: qemu, Vet: vet, Budget: &d.budget, Tracker: m.tracker, Ended: func(result error) {
		door.Close()
		if result == nil {
			m.setDowntime(d.platform.Downtime(d.migrations, domain))
		}
		d.record(m, result)
	}}), nil
}

var errDisksInClear = advice.With(errors.New("its disks are being copied in the clear, past the daemons"),
	"set redirect: true on both hosts, or give virsh --disks-uri unix:///run/qrdma/PEER/disks")

// admitMemory looks at the disks first. Their connections stay open until the guest has moved.
func (d *Daemon) admitMemory(ctx context.Context, s *settings, m *live, domain platform.Guest, peer *session.Destination) error {
	stage := d.transfers.stageOf(d.claim(domain.PID))
	if (stage.CopiesDisks || !d.platform.HasJobs()) && !stage.TLS {
		bypasses, err := platform.Bypasses(ctx, d.platform, domain)
		if err != nil {
			return err
		}
		m.tracker.DisksInClear.Store(slices.ContainsFunc(bypasses, func(b platform.Bypass) bool { return b.Disks }))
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
func (d *Daemon) vet(ctx context.Context, domain platform.Guest) error {
	bypasses, err := platform.Bypasses(ctx, d.platform, domain)
	if slices.ContainsFunc(bypasses, func(b platform.Bypass) bool { return !b.Disks }) {
		return errBypassed
	}
	return err
}

// door is where a QEMU waits for its guest, or for its disks.
type door interface {
	Dial(context.Context) (net.Conn, error)
	Close()
}

// findDoor goes by the address that the source QEMU has dialled, which is not valid for a unix socket.
func (d *Daemon) findDoor(ctx context.Context, domain platform.Guest, hello rdmaproto.Hello) (door, error) {
	if !hello.Listener.IsValid() {
		listener, err := d.platform.Socket(domain, hello.Disks)
		if err != nil {
			return nil, fmt.Errorf("domain %q on %s: %w", domain.Name, d.settings.Load().Name, err)
		}
		return listener, nil
	}
	listener, err := d.tcpListener(ctx, domain, hello.Listener)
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

func (d *Daemon) tcpListener(ctx context.Context, domain platform.Guest, dialled netip.AddrPort) (*platform.TCPListener, error) {
	s := d.settings.Load()
	listeners, err := d.platform.Listeners(ctx, domain)
	i := slices.IndexFunc(listeners, func(l *platform.TCPListener) bool { return l.Takes(dialled) })
	switch {
	case err != nil:
	case i < 0:
		err = platform.ErrNotListening
	case listeners[i].Doubtful && !s.RedirectPorts.Has(dialled.Port()):
		err = advice.With(errors.New("the port may be that of one of its own QEMU options"), "migrate it by a port in %v", s.RedirectPorts)
	default:
		return listeners[i], nil
	}
	return nil, fmt.Errorf("domain %q on %s, at %v: %w", domain.Name, s.Name, dialled, err)
}
