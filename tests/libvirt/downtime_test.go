package libvirt_test

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func (g *guest) downtimeLimit() uint64 {
	g.on.t.Helper()
	ms, err := g.on.libvirt.DomainMigrateGetMaxDowntime(g.domain(), 0)
	lab.Check(g.on.t, err)
	return ms
}

func TestTheDaemonRaisesTheDowntimeLimitWithinItsBound(t *testing.T) {
	a, b := hosts(t, redirectOn, "max-downtime: 5ms")
	g := a.boot(spec{})

	t.Log("a bound that is too low is used up, and the guest that stays has its old limit")
	g.prolong()
	virsh := g.startMigration("--auto-converge", "--auto-converge-initial", "1", "--auto-converge-increment", "1")
	lab.Eventually(t, "the bound to be reached", func() bool { return b.latest(g).NotConverging })
	if r := a.latest(g); g.downtimeLimit() != 5 || !r.DowntimeRaised || r.DowntimeNeededMS <= 5 || strings.Contains(r.Advice, "auto-converge") {
		t.Errorf("the limit is %d ms, and the report %+v", g.downtimeLimit(), r)
	}
	g.allowDowntime(7)
	lab.Eventually(t, "the platform's own limit to show", func() bool { r := a.latest(g); return r.DowntimeLimitMS == 7 && r.NotConverging })
	a.run("virsh", "domjobabort", g.name)
	if g.stays(virsh); g.downtimeLimit() != 1 {
		t.Errorf("the limit is left at %d ms", g.downtimeLimit())
	}

	t.Log("under a high bound, it gets what it needs")
	a.reload("reloaded", redirectOn, "max-downtime: 10m")
	r := g.arrives(g.startMigration())
	if !r.DowntimeRaised || r.DowntimeLimitMS > 60_000 {
		t.Errorf("the report: %+v", r)
	}
	a.daemon.AwaitLog("downtime limit is raised.*domain=" + g.name)
}

func TestEvacuateRaisesTheLimitBeforeItSlowsAGuestDown(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{})
	stuck := []string{"--bandwidth", "8", "--downtime", "1"}
	evacuation := a.batch(append([]string{"evacuate", b.name, "--max-downtime", "1m"}, stuck...)...)
	if d := summaryOf(t, evacuation, 0)[g.name]; d.Tries != 1 || d.AutoConverge || !d.Report.DowntimeRaised {
		t.Errorf("the summary: %+v, %+v", d, d.Report)
	}
	g.arrived()

	t.Log("where that is not enough, the try that it aborts is no failure")
	restore := a.batch("restore", "--bandwidth", "8", "--downtime", "1", "--max-downtime", "20")
	restore.AwaitLog("(?s)downtime limit is raised.*moved again with auto-converge.*try=2")
	lab.Eventually(t, "the second try", func() bool { r := b.latest(g); return r.Status == report.Running && r.Pass > 0 })
	g.hurry()
	if d := summaryOf(t, restore, 0)[g.name]; d.Tries != 2 || d.Status != migrate.Moved || !d.AutoConverge {
		t.Errorf("the summary: %+v", d)
	}
	g.arrived()
	for h, role := range map[*host]string{a: report.Destination, b: report.Source} {
		count := func(result string) float64 {
			return h.metrics()[`qrdma_migrations_total{result="`+result+`",role="`+role+`"}`]
		}
		if status := h.run(lab.Binary, "status"); count("cancelled") != 1 || count("failed") != 0 || strings.Contains(status, "failed") {
			t.Errorf("%s counts %v failures, and shows:\n%s", h.name, count("failed"), status)
		}
	}
}
