package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// mainTimeout is how long a multifd channel waits for its migration. libvirt has
	// QEMU open the return path, so the main channel speaks before any slow set-up.
	mainTimeout = 20 * time.Second
	// noticeTime is how long QEMU gets to notice that its main channel is closed.
	noticeTime = 2 * time.Second
)

// take gives a connection to the migration of the QEMU that writes to it, and
// starts that migration at its main channel.
func (d *Daemon) take(ctx context.Context, peer string, in intake.Channel) bool {
	for began := time.Now(); ; {
		if m := d.registry.outgoing(in.PID, peer); m != nil && m.outgoing.Take(in) {
			return true
		}
		if in.Kind != stream.ChannelMultifd {
			return !in.Silent && d.startOutgoing(ctx, peer, in)
		}
		at, refused := d.refusals.Load(in.PID)
		if refused && at.(time.Time).After(began) || in.HungUp() || time.Since(began) > mainTimeout || notify.Sleep(ctx, 2*time.Millisecond) != nil {
			// A QEMU that is blocked on this channel would not look at its main one.
			_ = in.Conn.SetDeadline(time.Now().Add(noticeTime))
			_, _ = io.Copy(io.Discard, in.Conn)
			return false
		}
	}
}

func (d *Daemon) startOutgoing(ctx context.Context, name string, in intake.Channel) bool {
	s := d.settings.Load()
	domain, err := s.domainOf(ctx, in)
	m := newLive(report.NewID(), report.Source, name, domain)
	peer, missing := s.PeerNamed(name)
	if err = errors.Join(err, missing); err == nil {
		m.outgoing = source.New(source.Options{
			Session: s.client(peer.Address), Peer: peer.Address, Tracker: m.tracker, Log: d.log.With("domain", domain.Name),
			Stopped: func(ctx context.Context) bool {
				now, err := s.libvirt.Domain(ctx, domain.UUID)
				return err == nil && now.Phase == virt.Migrating
			},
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
		now := time.Now()
		d.refusals.Store(in.PID, now)
		time.AfterFunc(mainTimeout, func() { d.refusals.CompareAndDelete(in.PID, now) })
		d.refuse(m, err)
		return false
	}
	d.workers.Go(func() {
		defer m.abort(nil)
		d.record(m, d.lastWord(m.outgoing.Run(ctx), domain, s.awaitDeparture))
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
