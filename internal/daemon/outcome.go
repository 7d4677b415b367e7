package daemon

import (
	"cmp"
	"errors"
	"os"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/nova"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// refusal is the result of a migration that was not begun.
type refusal struct{ error }

func (r refusal) Error() string { return "refused: " + r.error.Error() }
func (r refusal) Unwrap() error { return r.error }

func (d *Daemon) refuse(m *live, cause error) {
	cause = refusal{cmp.Or(proc.Shortage(cause), cause)}
	if m.recovers {
		cause = handover.Verdict{Owner: handover.Split, Advice: handover.AskLibvirt, Cause: cause}
	}
	d.record(m, cause)
}

// recordBypass notes a migration that has gone past the daemon, whatever has become of it.
func (d *Daemon) recordBypass(m *live, encrypted bool, cause error) {
	m.tracker.End(cause)
	r := m.tracker.Report()
	r.Status, r.Phase, r.Encrypted = report.Bypassed, handover.Opening.String(), encrypted
	d.log.Warn("migration bypassed", "migration", r.ID, "domain", r.Guest, "role", r.Role, "peer", r.Peer, "encrypted", encrypted, "cause", r.Error)
	d.registry.end(m, r)
}

// record logs how a migration has ended, and takes it off the live ones.
func (d *Daemon) record(m *live, result error) {
	m.tracker.End(result)
	r := m.tracker.Report()
	if errors.As(result, new(refusal)) && !r.OutcomeUnknown {
		r.Status = report.Refused
	}
	underQEMUsTLS := r.Status == report.Completed && d.transfers.stageOf(m.transfer).TLS
	if underQEMUsTLS {
		remedy, _ := nova.NativeTLS(os.DirFS("/"))
		r.Advice = nova.Cost + "; " + remedy
	}
	defer d.registry.end(m, r)
	log := d.log.With("migration", r.ID, "domain", r.Guest, "role", r.Role, "peer", r.Peer)
	if r.Status == report.Cancelled {
		log.Info("migration cancelled", "cause", r.Error)
		return
	} else if r.Status != report.Completed {
		log.Error("migration "+r.Status, "cause", r.Error)
		return
	}
	d.timings.observe(r)
	if r.DowntimeMS != nil {
		log = log.With("downtime_ms", *r.DowntimeMS)
	}
	if underQEMUsTLS {
		log = log.With("advice", r.Advice)
	}
	log.Info("migration completed", "transport", r.Transport, "encrypted", r.Encrypted, "total_ms", r.TotalMS,
		"bytes_direct", r.BytesDirect, "bytes_relayed", r.BytesRelayed, "bytes_disk", r.BytesDisk, "bytes_saved", r.Saved(), "reconnects", r.Reconnects)
}
