package daemon

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// The names and labels are a promise to users: add to them, and never change one.
var (
	activeMetric     = metric("migrations_active", "Migrations under way.", "role")
	waitingMetric    = metric("migrations_waiting", "Migrations that wait their turn.")
	endedMetric      = metric("migrations_total", "Migrations that have ended, were refused, or have gone past the daemon.", "role", "result")
	bytesMetric      = metric("bytes_total", "Bytes placed directly, relayed, on the wire, and of disks.", "role", "kind")
	savedMetric      = metric("saved_bytes_total", "Bytes that did not have to cross.", "role", "by")
	reconnectsMetric = metric("reconnects_total", "Broken links that came back.", "role")
	pinnedMetric     = metric("pinned_bytes", "Guest memory pinned now.")
	redirectedMetric = metric("peer_redirected", "Whether migrations to a peer are redirected.", "peer")
	peerUpMetric     = metric("peer_up", "Whether a peer's daemon has answered the last question.", "peer")
	cordonedMetric   = metric("cordoned", "Whether this host refuses new guests.")
	drainingMetric   = metric("draining", "Whether the daemon has been told to stop.")
	reloadMetric     = metric("last_reload_successful", "Whether the settings in force are those that the daemon has last read.")
	expiryMetric     = metric("certificate_expiry_timestamp_seconds", "When a certificate that is loaded ends, or its CA if that is sooner.", "certificate")
	buildMetric      = metric("build_info", "The daemon's release.", "version")
	passedMetric     = metric("plain_connections_total", "Connections of migrations that were left to plain QEMU.")

	infoMetric       = ofMigration("info", "The phase of a migration under way, and what limits it.", "phase", "limited_by")
	remainingMetric  = ofMigration("remaining_bytes", "What is left of its pass.")
	dirtyMetric      = ofMigration("dirty_bytes_per_second", "How fast its guest dirties memory.")
	etaMetric        = ofMigration("eta_seconds", "The time that it has left, while it converges.")
	convergingMetric = ofMigration("converging", "Whether it is on its way to an end.")
	outageMetric     = ofMigration("outage_seconds", "For how long its link has been down.")
)

func metric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("qrdma_"+name, help, labels, nil)
}

func ofMigration(name, help string, labels ...string) *prometheus.Desc {
	return metric("migration_"+name, help, append([]string{"role", "domain"}, labels...)...)
}

// timings are the histograms of the migrations that have completed.
type timings struct{ duration, downtime *prometheus.HistogramVec }

func newTimings() timings {
	histogram := func(name, help string, buckets ...float64) *prometheus.HistogramVec {
		h := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "qrdma_" + name, Help: help, Buckets: buckets}, []string{"role"})
		h.WithLabelValues(report.Source)
		h.WithLabelValues(report.Destination)
		return h
	}
	return timings{
		histogram("migration_duration_seconds", "How long completed migrations took.", 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600),
		histogram("migration_downtime_seconds", "How long their guests stood still.", 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 5, 30),
	}
}

func (t timings) observe(r report.Report) {
	t.duration.WithLabelValues(r.Role).Observe(float64(r.TotalMS) / 1000)
	if r.DowntimeMS != nil {
		t.downtime.WithLabelValues(r.Role).Observe(float64(*r.DowntimeMS) / 1000)
	}
}

type samples chan<- prometheus.Metric

func (out samples) count(desc *prometheus.Desc, value uint64, labels ...string) {
	out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), labels...)
}

func (out samples) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

func (d *Daemon) collectMigrations(into chan<- prometheus.Metric) {
	out := samples(into)
	current, _, ended := d.registry.reports()
	var waiting float64
	active, shown := map[string]float64{}, map[[2]string]bool{}
	for _, r := range slices.Backward(current) { // a second try may run beside the end of the first
		if r.Waiting {
			waiting++
			continue
		}
		ended[r.Role].add(r)
		active[r.Role]++
		if key := [2]string{r.Role, r.Guest}; !shown[key] {
			shown[key] = true
			out.migration(r)
		}
	}
	for role, sum := range ended {
		out.gauge(activeMetric, active[role], role)
		out.count(endedMetric, sum.completed, role, "completed")
		out.count(endedMetric, sum.failed, role, "failed")
		out.count(endedMetric, sum.unknown, role, "unknown")
		out.count(endedMetric, sum.refused, role, report.Refused)
		out.count(endedMetric, sum.bypassed, role, report.Bypassed)
		out.count(endedMetric, sum.cancelled, role, report.Cancelled)
		out.count(bytesMetric, sum.direct, role, "direct")
		out.count(bytesMetric, sum.relayed, role, "relayed")
		out.count(bytesMetric, sum.wire, role, "wire")
		out.count(bytesMetric, sum.disk, role, "disk")
		out.count(savedMetric, sum.unchanged, role, "unchanged")
		out.count(savedMetric, sum.compressed, role, "compression")
		out.count(reconnectsMetric, sum.reconnects, role)
	}
	out.gauge(waitingMetric, waiting)
	out.count(passedMetric, ended[report.Source].passed)
}

func (d *Daemon) collectHost(into chan<- prometheus.Metric) {
	out := samples(into)
	out.gauge(buildMetric, 1, d.version)
	out.gauge(cordonedMetric, oneIf(d.cordon.isSet()))
	out.gauge(drainingMetric, oneIf(d.registry.isDraining()))
	out.gauge(reloadMetric, oneIf(!d.reloadFailed.Load()))
	out.gauge(pinnedMetric, float64(d.budget.Used()))
	for role, end := range d.settings.Load().expiries {
		out.gauge(expiryMetric, float64(end.Unix()), string(role))
	}
	for peer, up := range d.peers.health() {
		out.gauge(peerUpMetric, oneIf(up), peer)
	}
	for _, peer := range d.peerStatus() {
		out.gauge(redirectedMetric, oneIf(peer.Redirected), peer.Peer)
	}
}

func (out samples) migration(r report.Report) {
	domain := strings.ToValidUTF8(r.Guest, "?")
	out.gauge(infoMetric, 1, r.Role, domain, r.Phase, r.LimitedBy)
	out.gauge(dirtyMetric, float64(r.DirtyRate), r.Role, domain)
	out.gauge(convergingMetric, oneIf(!r.NotConverging), r.Role, domain)
	out.gauge(outageMetric, float64(r.OutageMS)/1000, r.Role, domain)
	if r.RemainingBytes != nil {
		out.gauge(remainingMetric, float64(*r.RemainingBytes), r.Role, domain)
	}
	if r.EtaMS != nil {
		out.gauge(etaMetric, float64(*r.EtaMS)/1000, r.Role, domain)
	}
}
