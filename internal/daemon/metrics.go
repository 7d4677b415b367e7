package daemon

import (
	"context"
	"log/slog"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// The port has no authentication, so these bound what strangers can make it hold.
const (
	maxScrapers     = 64
	maxScrapeHeader = 16 << 10
)

// The names and labels are a promise to users: add to them, and never change one.
var (
	activeMetric     = metric("migrations_active", "Migrations under way.", "role")
	endedMetric      = metric("migrations_total", "Migrations that have ended or were refused.", "role", "result")
	bytesMetric      = metric("bytes_total", "Bytes placed directly, relayed, and on the wire.", "role", "kind")
	reconnectsMetric = metric("reconnects_total", "Broken links that came back.", "role")
	pinnedMetric     = metric("pinned_bytes", "Guest memory pinned now.")
)

func metric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("qrdma_"+name, help, labels, nil)
}

func (d *Daemon) collect(out chan<- prometheus.Metric) {
	emit := func(desc *prometheus.Desc, kind prometheus.ValueType, value uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, kind, float64(value), labels...)
	}
	current, _, ended := d.registry.reports()
	for role, sum := range ended {
		var active uint64
		for _, r := range current {
			if r.Role == role {
				sum.add(r)
				active++
			}
		}
		emit(activeMetric, prometheus.GaugeValue, active, role)
		emit(endedMetric, prometheus.CounterValue, sum.completed, role, "completed")
		emit(endedMetric, prometheus.CounterValue, sum.failed, role, "failed")
		emit(endedMetric, prometheus.CounterValue, sum.unknown, role, "unknown")
		emit(bytesMetric, prometheus.CounterValue, sum.direct, role, "direct")
		emit(bytesMetric, prometheus.CounterValue, sum.relayed, role, "relayed")
		emit(bytesMetric, prometheus.CounterValue, sum.wire, role, "wire")
		emit(reconnectsMetric, prometheus.CounterValue, sum.reconnects, role)
	}
	emit(pinnedMetric, prometheus.GaugeValue, d.budget.Used())
}

func (d *Daemon) serveMetrics(listener net.Listener) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(d.collect), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{
		Handler: routes, ReadTimeout: controlTimeout, WriteTimeout: controlTimeout,
		MaxHeaderBytes: maxScrapeHeader, ErrorLog: slog.NewLogLogger(d.log.Handler(), slog.LevelWarn),
	}
	// Only the latest connections stay open. Making new ones wait instead would let
	// idle strangers keep a scrape out.
	latest := make(chan net.Conn, maxScrapers)
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		if len(latest) == maxScrapers {
			_ = (<-latest).Close()
		}
		latest <- conn
		return ctx
	}
	_ = server.Serve(listener) // it ends with the listener
	_ = server.Close()
}
