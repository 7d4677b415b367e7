package host

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/qmp"
)

// settleTimeout bounds the wait for libvirt's last word.
const settleTimeout = 10 * time.Second

// Libvirt is what a migration asks of a [virt.Host].
type Libvirt interface {
	Domain(ctx context.Context, uuid string) (virt.Domain, error)
	FollowJob(context.Context, virt.Domain, func(virt.Job))
	RaiseDowntime(ctx context.Context, name string, limit time.Duration) (bool, error)
	AwaitSettled(context.Context, virt.Domain) (virt.Domain, error)
	DestroyIncoming(context.Context, virt.Domain) (bool, error)
}

// LibvirtSource is the [Outgoing] of a domain that libvirt migrates.
type LibvirtSource struct {
	BareSource
	Libvirt Libvirt
	Domain  virt.Domain
	// AutoConverge and MayPostcopy are as in [Status].
	AutoConverge, MayPostcopy bool

	job atomic.Pointer[virt.Job]
}

func (*LibvirtSource) Control() handover.Control { return handover.Libvirt }

func (s *LibvirtSource) Follow(ctx context.Context, _ Note) error {
	s.Libvirt.FollowJob(ctx, s.Domain, func(job virt.Job) { s.job.Store(&job) })
	return nil
}

func (s *LibvirtSource) Status() Status {
	job := s.job.Load()
	if job == nil {
		return Status{}
	}
	return Status{
		Progress: qmp.Progress{Pass: job.Pass, DirtyRate: job.DirtyRate, Remaining: job.Remaining},
		Limits:   qmp.Limits{Downtime: job.DowntimeLimit}, QEMUBandwidth: job.Bandwidth,
		AutoConverge: s.AutoConverge, MayPostcopy: s.MayPostcopy,
	}
}

func (s *LibvirtSource) RaiseDowntime(ctx context.Context, limit time.Duration) (bool, error) {
	return s.Libvirt.RaiseDowntime(ctx, s.Domain.Name, limit)
}

func (s *LibvirtSource) Stopped(ctx context.Context) bool {
	now, err := s.Libvirt.Domain(ctx, s.Domain.UUID)
	return err == nil && now.Phase == virt.Migrating
}

func (s *LibvirtSource) Inspect(ctx context.Context, note Note) {
	// libvirt has QEMU pause before switchover, so it knows of the stop before any device is sent.
	switch now, err := s.Libvirt.Domain(ctx, s.Domain.UUID); {
	case s.Domain.Phase == virt.Postcopy || err == nil && now.Phase == virt.Postcopy:
		note(handover.PostcopyEntered)
	case err == nil && now.Running:
		note(handover.GuestRuns)
	}
}

// Settle lets libvirt overrule a success. A guest that its user has paused looks the
// same either way.
func (s *LibvirtSource) Settle(ctx context.Context, v handover.Verdict, _ Note) handover.Event {
	if v.Owner != handover.AtDestination {
		return settled
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	if now, err := s.Libvirt.AwaitSettled(ctx, s.Domain); err == nil && now.Running {
		return handover.Event{Kind: handover.CalledOff, Cause: errors.New("libvirt has called the migration off at its end, and runs the guest at the source")}
	}
	return settled
}

// LibvirtDestination is the [Incoming] of a domain that libvirt has started for a migration.
type LibvirtDestination struct {
	BareDestination
	Libvirt Libvirt
	Domain  virt.Domain
	Log     *slog.Logger
	// Go runs what need not hold up the migration's end.
	Go func(func())
}

func (d *LibvirtDestination) Traits() Traits {
	return Traits{Control: handover.Libvirt, PID: d.Domain.PID, Held: true, Recovers: d.Domain.Phase == virt.Postcopy}
}

var errDomainEnded = errors.New("libvirt has ended the domain at the destination")

func (d *LibvirtDestination) Confirm(ctx context.Context, _ *proc.Process, _ uint64) error {
	_, err := d.Libvirt.AwaitSettled(ctx, d.Domain)
	if errors.Is(err, virt.ErrNoDomain) {
		return errDomainEnded
	}
	return err
}

// Settle lets libvirt overrule a success, and sees to a QEMU that has failed.
func (d *LibvirtDestination) Settle(ctx context.Context, v handover.Verdict) handover.Event {
	if v.Partial {
		d.Go(d.endStuckQEMU)
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	if v.Owner == handover.AtDestination && errors.Is(d.Confirm(ctx, nil, 0), errDomainEnded) {
		return handover.Event{Kind: handover.CalledOff, Cause: errDomainEnded}
	}
	return settled
}

// endStuckQEMU is for a QEMU that has had part of a guest, and can never have it
// whole. It should exit. But 7.2 may wait for a multifd channel for ever with
// its monitor blocked, and libvirt's job with it.
func (d *LibvirtDestination) endStuckQEMU() {
	const exitTimeout = 5 * time.Second
	qemu := d.Domain.PID.Open()
	defer qemu.Close()
	if qemu == nil || Exits(context.Background(), qemu, exitTimeout) {
		return
	}
	if ended, err := d.Libvirt.DestroyIncoming(context.Background(), d.Domain); ended {
		d.Log.Warn("destroyed a destination QEMU that was stuck after its migration had failed", "domain", d.Domain.Name)
	} else if err != nil && !errors.Is(err, virt.ErrNoDomain) {
		d.Log.Error("a destination QEMU is stuck after its migration has failed; destroy it on this host", "domain", d.Domain.Name, "cause", err)
	}
}
