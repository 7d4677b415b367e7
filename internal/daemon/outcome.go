package daemon

import (
	"cmp"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

func (d *Daemon) refuse(m *live, cause error) {
	cause = fmt.Errorf("refused: %w", cmp.Or(proc.Shortage(cause), cause))
	if m.recovers {
		cause = handover.Verdict{Owner: handover.Split, Advice: handover.AskLibvirt, Cause: cause}
	}
	d.record(m, cause)
}

// record logs how a migration has ended, and takes it off the live ones.
func (d *Daemon) record(m *live, result error) {
	m.tracker.End(result)
	r := m.tracker.Report()
	defer d.registry.end(m, r)
	log := d.log.With("migration", r.ID, "domain", r.Guest, "role", r.Role, "peer", r.Peer)
	if r.Status != report.Completed {
		log.Error("migration failed", "cause", r.Error)
		return
	}
	d.timings.observe(r)
	if r.DowntimeMS != nil {
		log = log.With("downtime_ms", *r.DowntimeMS)
	}
	log.Info("migration completed", "transport", r.Transport, "encrypted", r.Encrypted, "total_ms", r.TotalMS,
		"bytes_direct", r.BytesDirect, "bytes_relayed", r.BytesRelayed, "bytes_saved", r.Saved(), "reconnects", r.Reconnects)
}
