package source

import (
	"cmp"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const outlookInterval = 500 * time.Millisecond

// outlook is what the source expects of the migration. It belongs to the task that announces it.
type outlook struct {
	forecast forecast
	// latest is nil until pages move, and is replaced, never changed.
	latest *rdmaproto.Outlook

	// The counters when latest was made.
	at     time.Time
	sent   uint64
	link   lane.Times
	worked map[*channel]time.Duration
}

// lookAhead takes one more sample, and from time to time renews the outlook.
func (m *Migration) lookAhead(o *outlook) {
	status := m.Host.Status()
	now := sample{
		at: time.Now(), pass: cmp.Or(int(m.notices.pass.Load()), status.Pass),
		sent: m.Tracker.Direct.Load() + m.Tracker.Relayed.Load(), zeros: m.Tracker.Zero.Load(),
		settled: m.loop.Is((*handover.Source).Decided), outage: m.session.Broken(),
	}
	if now.sent == 0 && !now.outage {
		o.at = now.at
		return
	}
	_, now.dirtyRate = m.passes()
	o.forecast.note(now)
	if now.at.Sub(o.at) < outlookInterval {
		return
	}
	next := &rdmaproto.Outlook{LimitedBy: m.limitedBy(o, now), NotConverging: !o.forecast.converging()}
	switch _, left := m.governor.look(int64(now.pass)); {
	case status.Pass > 0:
		next.RemainingBytes = &status.Remaining
	case now.pass == 1 && left > 0:
		next.RemainingBytes = new(uint64(left))
	case now.pass > 1 && !now.settled:
		next.RemainingBytes = new(o.forecast.leftOfPass())
	}
	if next.RemainingBytes != nil {
		if left, known := o.forecast.timeLeft(*next.RemainingBytes); known {
			next.EtaMS = new(left.Milliseconds())
		}
	}
	if next.NotConverging {
		next.Advice = convergenceAdvice(next.LimitedBy, o.forecast.passTime)
	}
	o.latest, o.at, o.sent = next, now.at, now.sent
	m.Tracker.SetOutlook(*next)
}

// limitedBy names what has held the migration back since the last outlook. Each stage makes those
// before it wait, so the last one that was busy for most of the time is the limit.
func (m *Migration) limitedBy(o *outlook, now sample) string {
	elapsed := now.at.Sub(o.at)
	mostly := func(d time.Duration) bool { return d > elapsed/2 }
	link := m.session.Link.Times()
	before := o.link
	o.link = link
	var busiest time.Duration
	worked := map[*channel]time.Duration{}
	for _, c := range m.channels() {
		worked[c] = time.Duration(c.worked.Load())
		busiest = max(busiest, worked[c]-o.worked[c])
	}
	o.worked = worked
	// QEMU keeps to its own cap in bursts of 100 ms, so one more or less falls into an interval.
	status := m.Host.Status()
	qemuCap := float64(cmp.Or(status.QEMUBandwidth, status.Limits.Bandwidth))
	atQEMUCap := qemuCap > 0 && !now.settled && float64(now.sent-o.sent) > 0.7*qemuCap*elapsed.Seconds()
	linkFull := mostly(link.Carrying - before.Carrying)
	switch {
	case now.outage:
		return report.ByOutage
	case mostly(link.Capped-before.Capped) || m.session.PeerCapped.Load() || atQEMUCap:
		return report.ByCap
	case linkFull && link.PeerBusy:
		return report.ByDestination
	case linkFull || link.HeldAt.After(o.at):
		return report.ByLink
	case mostly(busiest):
		return report.BySource
	}
	return report.ByQEMU
}

// convergenceAdvice takes how long a pass takes, which is the downtime that would end the migration.
func convergenceAdvice(limitedBy string, pass time.Duration) string {
	const step = 100 * time.Millisecond
	advice := fmt.Sprintf("allow a downtime of %d ms, or migrate with auto-converge or postcopy", (pass + pass/4 + step).Truncate(step).Milliseconds())
	if limitedBy == report.ByCap {
		return "raise the bandwidth cap, " + advice
	}
	return advice
}
