package libvirt_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// prometheus is a real one on a host, which scrapes all hosts and has the shipped rules.
type prometheus struct{ on *host }

const prometheusAddress = "127.0.0.1:9090"

func monitoringFile(t *testing.T, name string) (path, text string) {
	path = filepath.Join(lab.Root(), "configs/monitoring", name)
	content, err := os.ReadFile(path)
	lab.Check(t, err)
	return path, string(content)
}

func (h *host) startPrometheus() prometheus {
	rules, _ := monitoringFile(h.t, "alerts.yml")
	settings := fmt.Sprintf(`global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: qrdma-proxy, static_configs: [{targets: [%q, %q]}]}]`, rules, h.metricsAddress(), h.peer.metricsAddress())
	lab.Check(h.t, os.WriteFile(h.dir+"/prometheus.yml", []byte(settings), 0o644))
	h.start(lab.Item(h.t, "prometheus")+"/usr/bin/prometheus", "--config.file="+h.dir+"/prometheus.yml",
		"--storage.tsdb.path="+h.dir+"/tsdb", "--web.listen-address="+prometheusAddress).AwaitLog("ready to receive web requests")
	return prometheus{h}
}

// await returns once a query has a result that is a number.
func (p prometheus) await(query string) {
	t := p.on.t
	t.Helper()
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(_ context.Context, _, address string) (net.Conn, error) { return p.on.dial(address) },
	}}
	lab.Eventually(t, "a result of "+query, func() bool {
		response, err := client.PostForm("http://"+prometheusAddress+"/api/v1/query", url.Values{"query": {query}})
		lab.Check(t, err)
		defer response.Body.Close()
		var reply struct {
			Error string
			Data  struct{ Result []struct{ Value [2]any } }
		}
		if lab.Check(t, json.NewDecoder(response.Body).Decode(&reply)); reply.Error != "" {
			t.Fatalf("%s: %s", query, reply.Error)
		}
		return len(reply.Data.Result) > 0 && reply.Data.Result[0].Value[1] != "NaN"
	})
}

func TestEachQueryOfTheDashboardAndEachAlertHasItsMetrics(t *testing.T) {
	a, b := idleHosts(t)
	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/pki", "--renew", "--days", "10", b.name)
	b.serve(redirectOn)
	a.serve(redirectOn)
	server := a.startPrometheus()
	moved, moving := a.boot(spec{}), a.boot(spec{})
	server.await(`count(qrdma_build_info) == 2`)
	moved.migrate()
	virsh := moving.startSlowly()

	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}
	_, text := monitoringFile(t, "dashboard.json")
	lab.Check(t, json.Unmarshal([]byte(text), &dashboard))
	queries := 0
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			server.await(strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m").Replace(target.Expr))
			queries++
		}
	}
	if queries != strings.Count(text, `"expr"`) || queries == 0 {
		t.Errorf("only %d queries were tried", queries)
	}
	hosts := regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).FindStringSubmatch(dashboard.Templating.List[1].Query)
	server.await(fmt.Sprintf(`%s{%s!=""}`, hosts[1], hosts[2]))
	_, rules := monitoringFile(t, "alerts.yml")
	for _, selector := range regexp.MustCompile(`\b(qrdma_\w+|up)(\{[^}]*\})?`).FindAllString(rules, -1) {
		server.await(selector)
	}

	t.Log("the host's own metrics follow what happens to it")
	server.await(fmt.Sprintf(`count(ALERTS{alertstate="firing"}) == 1 and count(ALERTS{alertname="QrdmaCertificateExpiresSoon",instance=%q})`, b.metricsAddress()))
	if left := time.Until(time.Unix(int64(b.metrics()[`qrdma_certificate_expiry_timestamp_seconds{certificate="server"}`]), 0)); left.Round(24*time.Hour) != 240*time.Hour {
		t.Errorf("the certificate has %v left", left)
	}
	a.reload("cannot reload", "redirekt: true")
	server.await(`ALERTS{alertname="QrdmaReloadFailed"}`)
	a.reload("reloaded", redirectOn)
	server.await(`min(qrdma_last_reload_successful) == 1`)
	b.daemon.Signal(syscall.SIGTERM)
	server.await(`ALERTS{alertname="QrdmaDrainingLong"}`)
	moving.hurry()
	virsh.Expect(0)
	server.await(`ALERTS{alertname="QrdmaPeerDown",peer="hostb"} and on (peer) qrdma_peer_redirected == 0`)
}
