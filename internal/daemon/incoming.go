package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/dest"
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
	return dest.New(peer, dest.Options{
		Target: dest.Target{
			PID: domain.PID, Dial: listener.Dial, Postcopy: m.recovers,
			Confirm: func(ctx context.Context) error { return s.awaitArrival(ctx, domain) },
		},
		Budget: &d.budget, Tracker: m.tracker,
		Ended: func(result error) {
			listener.Close()
			d.record(m, d.lastWord(result, domain, s.awaitArrival))
			mayHaveLoaded := result == nil || errors.As(result, new(*report.Unknown)) || errors.As(result, new(*report.Leftover))
			if fed := m.tracker.Relayed.Load() > 0; fed && !mayHaveLoaded && !m.recovers {
				d.workers.Go(func() { d.endStuckQEMU(s.libvirt, domain) })
			}
		},
	}), nil
}

// endStuckQEMU is for a QEMU that has had part of a guest, and can never have it
// whole. It should exit. But 7.2 may wait for a multifd channel for ever with
// its monitor blocked, and libvirt's job with it.
func (d *Daemon) endStuckQEMU(host virt.Host, domain virt.Domain) {
	const exitTimeout = 5 * time.Second
	for began := time.Now(); time.Since(began) < exitTimeout; time.Sleep(50 * time.Millisecond) {
		if !domain.PID.Alive() {
			return
		}
	}
	if ended, err := host.DestroyIncoming(context.Background(), domain); ended {
		d.log.Warn("destroyed a destination QEMU that was stuck after its migration had failed", "domain", domain.Name)
	} else if err != nil && !errors.Is(err, virt.ErrNoDomain) {
		d.log.Error("a destination QEMU is stuck after its migration has failed; destroy it on this host", "domain", domain.Name, "cause", err)
	}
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
