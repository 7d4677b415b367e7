package source

import (
	"cmp"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const outlookInterval = 500 * time.Millisecond

// outlook is what the source expects of the migration. It belongs to the task that announces it.
type outlook struct {
	forecast flow.Forecast
	// latest is nil until pages move, and is replaced, never changed.
	latest *rdmaproto.Outlook

	// The counters when latest was made.
	at   time.Time
	sent uint64
}

// lookAhead takes one more sample, and from time to time renews the outlook.
func (m *Migration) lookAhead(o *outlook) {
	status := m.Host.Status()
	now := flow.Sample{
		At: time.Now(), Pass: cmp.Or(int(m.notices.pass.Load()), status.Pass),
		Sent: m.Tracker.Direct.Load() + m.Tracker.Relayed.Load(), Zeros: m.Tracker.Zero.Load(),
		Downtime: status.Limits.Downtime, DirtyRate: status.DirtyRate,
		Settled: m.loop.Is((*handover.Source).Decided), Outage: m.session.Broken(),
	}
	if now.Sent == 0 && !now.Outage {
		o.at = now.At
		return
	}
	o.forecast.Note(now)
	if now.At.Sub(o.at) < outlookInterval {
		return
	}
	next := &rdmaproto.Outlook{LimitedBy: m.limitedBy(o, now, status), DowntimeLimitMS: now.Downtime.Milliseconds(), DowntimeRaised: m.Tracker.Report().DowntimeRaised}
	switch left := m.leftOfFirstPass(); {
	case status.Pass > 0:
		next.RemainingBytes = &status.Remaining
	case now.Pass == 1 && left > 0:
		next.RemainingBytes = &left
	case now.Pass > 1 && !now.Settled:
		next.RemainingBytes = new(o.forecast.LeftOfPass())
	}
	if next.RemainingBytes != nil {
		if left, known := o.forecast.TimeLeft(*next.RemainingBytes); known {
			next.EtaMS = new(left.Milliseconds())
		}
	}
	if needed := o.forecast.NeededDowntime(); !o.forecast.Converging() && !m.downtime.Raise(m.Host, needed, m.log, m.spawn) {
		next.NotConverging, next.DowntimeNeededMS = true, needed.Milliseconds()
		next.Advice = report.Remedies{AutoConverge: status.AutoConverge, Postcopy: status.MayPostcopy}.Advise(*next)
	}
	o.latest, o.at, o.sent = next, now.At, now.Sent
	m.Tracker.SetOutlook(*next)
}

// limitedBy names what has held the migration back since the last outlook. Each stage makes those
// before it wait, so the last one that was busy for most of the time is the limit.
func (m *Migration) limitedBy(o *outlook, now flow.Sample, status host.Status) string {
	elapsed := now.At.Sub(o.at)
	var busiest time.Duration
	for _, c := range m.channels() {
		busiest = max(busiest, time.Duration(c.worked.Swap(0)))
	}
	// QEMU keeps to its own cap in bursts of 100 ms, so one more or less falls into an interval.
	qemuCap := float64(cmp.Or(status.QEMUBandwidth, status.Limits.Bandwidth))
	atQEMUCap := qemuCap > 0 && !now.Settled && float64(now.Sent-o.sent) > 0.7*qemuCap*elapsed.Seconds()
	switch limit := m.session.Link.LimitedBy(); {
	case now.Outage:
		return report.ByOutage
	case limit == flow.ByCap || atQEMUCap:
		return report.ByCap
	case limit == flow.ByPeer:
		return report.ByDestination
	case limit == flow.ByLink:
		return report.ByLink
	case limit == flow.ByHost || busiest > elapsed/2:
		return report.BySource
	}
	return report.ByQEMU
}
