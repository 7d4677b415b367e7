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

func (d *Daemon) serveMetrics(listener net.Listener) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(d.collectMigrations), prometheus.CollectorFunc(d.collectHost),
		d.timings.duration, d.timings.downtime,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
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
