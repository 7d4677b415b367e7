package packaging

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// story is what two hosts' metrics do. The alert must fire for the first at one time and not at another, and never for the second.
type story struct {
	// series has the values of each metric with its labels, on the host in trouble and on a sound one, a minute apart.
	series       map[string][2]string
	quiet, fires string
}

func counter(result string) string {
	return fmt.Sprintf(`qrdma_migrations_total{role="source",result=%q`, result)
}

const days = 24 * 60 * 60

var stories = map[string]story{
	"QrdmaDaemonDown":        {map[string][2]string{`up{job="qrdma-proxy"`: {"1 0x20", "1 0x20"}, `qrdma_cordoned{job="qrdma-proxy"`: {"0 stale", "1 stale"}}, "4m", "15m"},
	"QrdmaOutcomeUnknown":    {map[string][2]string{counter("unknown"): {"0x5 1x30", "2x35"}}, "30m", "7m"},
	"QrdmaMigrationBypassed": {map[string][2]string{counter("bypassed"): {"0x5 1x30", "3x5 0x30"}}, "4m", "7m"},
	"QrdmaMigrationsFailing": {map[string][2]string{counter("failed"): {"0x5 1x5 2x20", "0x30"}, counter("refused"): {"0x15 1x15", "0x30"}, counter("cancelled"): {"0x30", "0+1x30"}}, "13m", "20m"},
	"QrdmaLinkDown":          {map[string][2]string{`qrdma_migration_outage_seconds{role="source",domain="vm"`: {"0 5 65", "0 10 0"}}, "1m", "2m"},
	"QrdmaNotConverging":     {map[string][2]string{`qrdma_migration_converging{role="source",domain="vm"`: {"1 0x20", "1 0x5 stale"}}, "8m", "15m"},
	"QrdmaMigrationsWaiting": {map[string][2]string{`qrdma_migrations_waiting{job="j"`: {"1x40", "1x20 0x20"}}, "20m", "35m"},
	"QrdmaPeerDown":          {map[string][2]string{`qrdma_peer_up{peer="c"`: {"0x40", "0x40"}, `qrdma_peer_up{peer="d"`: {"0x15 1x25", "0x15 1x25"}}, "20m", "35m"},
	"QrdmaRedirectBlocked":   {map[string][2]string{`qrdma_peer_redirected{peer="c"`: {"0x10", "0x10"}, `qrdma_peer_up{peer="c"`: {"1x10", "0x10"}}, "3m", "8m"},
	"QrdmaCertificateExpiresSoon": {map[string][2]string{
		`qrdma_certificate_expiry_timestamp_seconds{certificate="server"`: {fmt.Sprint(30*days+300, "x10"), fmt.Sprint(31*days, "x10")},
		`qrdma_certificate_expiry_timestamp_seconds{certificate="client"`: {fmt.Sprint(90*days, "x10"), fmt.Sprint(31*days, "x10")}}, "4m", "6m"},
	"QrdmaCertificateExpiring": {map[string][2]string{`qrdma_certificate_expiry_timestamp_seconds{certificate="client"`: {fmt.Sprint(3*days+300, "x10"), fmt.Sprint(4*days, "x10")}}, "4m", "6m"},
	"QrdmaReloadFailed":        {map[string][2]string{`qrdma_last_reload_successful{job="j"`: {"1 0x10", "1 0 0 1x8"}}, "3m", "8m"},
	"QrdmaDrainingLong":        {map[string][2]string{`qrdma_draining{job="j"`: {"1x14", "1x5 0x9"}}, "8m", "12m"},
	"QrdmaCordonedLong":        {map[string][2]string{`qrdma_cordoned{job="j"`: {"1x1500", "1x600 0x900"}}, "23h", "25h"},
}

func TestEachAlertFiresWhenItShouldAndOnlyThen(t *testing.T) {
	promtool, rules := lab.Item(t, "prometheus")+"/usr/bin/promtool", shipped("monitoring/alerts.yml")
	lab.Run(t, promtool, "check", "rules", "--lint=all", "--lint-fatal", rules)
	var file struct {
		Groups []struct{ Rules []struct{ Alert string } }
	}
	lab.Check(t, yaml.Unmarshal([]byte(read(t, rules)), &file))
	if len(file.Groups[0].Rules) != len(stories) {
		t.Errorf("there are %d alerts, and %d stories", len(file.Groups[0].Rules), len(stories))
	}
	type object = map[string]any
	var tests []object
	for _, rule := range file.Groups[0].Rules {
		s := stories[rule.Alert]
		var input []object
		for metric, values := range s.series {
			for i, host := range []string{"troubled", "sound"} {
				input = append(input, object{"series": fmt.Sprintf("%s,instance=%q}", metric, host), "values": values[i]})
			}
		}
		firing := fmt.Sprintf(`count(ALERTS{alertname=%q,alertstate="firing"})`, rule.Alert)
		tests = append(tests, object{"name": rule.Alert, "interval": "1m", "input_series": input, "promql_expr_test": []object{
			{"expr": firing, "eval_time": s.quiet, "exp_samples": []object{}},
			{"expr": firing, "eval_time": s.fires, "exp_samples": []object{{"labels": "{}", "value": 1}}},
			{"expr": fmt.Sprintf(`ALERTS{alertname=%q,alertstate="firing",instance="sound"}`, rule.Alert), "eval_time": s.fires, "exp_samples": []object{}},
		}})
	}
	text, err := json.Marshal(object{"rule_files": []string{rules}, "tests": tests})
	lab.Check(t, err)
	path := filepath.Join(t.TempDir(), "tests.yml")
	lab.Check(t, os.WriteFile(path, text, 0o644))
	lab.Run(t, promtool, "test", "rules", path)
}
