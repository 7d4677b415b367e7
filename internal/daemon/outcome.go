package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// advice replaces that of the pipelines, which is for somebody who controls the
// QEMUs. Here libvirt does.
const advice = "libvirt decides where the guest runs, and `virsh domstate --reason` on both hosts shows that. " +
	"If either says post-copy, each host has part of the guest: destroy neither, and repeat virsh migrate with --postcopy --postcopy-resume"

// settleTimeout bounds the wait for libvirt's last word.
const settleTimeout = 10 * time.Second

// lastWord lets libvirt overrule a success: it may still call a migration off
// after both QEMUs have completed it.
func (d *Daemon) lastWord(result error, domain virt.Domain, await func(context.Context, virt.Domain) error) error {
	if result != nil {
		return result
	}
	ctx, cancel := context.WithTimeout(d.migrations, settleTimeout)
	defer cancel()
	if err := await(ctx, domain); ctx.Err() == nil {
		return err
	}
	return nil
}

func (s *settings) awaitArrival(ctx context.Context, domain virt.Domain) error {
	_, err := s.libvirt.AwaitSettled(ctx, domain)
	if errors.Is(err, virt.ErrNoDomain) {
		return errors.New("libvirt has ended the domain at the destination")
	}
	return err
}

func (s *settings) awaitDeparture(ctx context.Context, domain virt.Domain) error {
	// A guest that its user has paused looks the same before and after.
	if now, err := s.libvirt.AwaitSettled(ctx, domain); err == nil && now.Running {
		return errors.New("libvirt has called the migration off at its end, and runs the guest at the source")
	}
	return nil
}

func (d *Daemon) refuse(m *live, cause error) {
	d.record(m, fmt.Errorf("refused: %w", cause))
}

// record logs how a migration has ended, and takes it off the live ones.
func (d *Daemon) record(m *live, result error) {
	r := m.tracker.Report()
	if leftover, is := errors.AsType[*report.Leftover](result); is {
		result = leftover.Cause // libvirt sees to the rest
	}
	if unknown, is := errors.AsType[*report.Unknown](result); is {
		result = &report.Unknown{Cause: unknown.Cause, Advice: advice}
	} else if result != nil && m.recovers {
		result = &report.Unknown{Cause: result, Advice: advice}
	}
	r.SetResult(result)
	defer d.registry.end(m, r)
	log := d.log.With("migration", r.ID, "domain", r.Guest, "role", r.Role, "peer", r.Peer)
	if r.Status != report.Completed {
		log.Error("migration failed", "cause", r.Error)
		return
	}
	log.Info("migration completed", "transport", r.Transport, "encrypted", r.Encrypted, "total_ms", r.TotalMS,
		"bytes_direct", r.BytesDirect, "bytes_relayed", r.BytesRelayed, "reconnects", r.Reconnects)
}
