package libvirt_test

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestTooManyChannelsAreRefusedOrCapped(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{})
	g.hurry()
	if g.startMigration("--parallel", "--parallel-connections", "40").Wait() == 0 {
		t.Fatal("virsh has moved the guest")
	}
	lab.Contains(t, a.ended(g).Error, "QEMU has opened 40", "--parallel-connections")

	command := a.start(lab.Binary, "migrate", g.name, b.name, "--channels", "40")
	g.placedDirectly(g.arrives(command))
	lab.Contains(t, command.Log(), "wanted=40 channels=32")
}

func TestTheMigrateCommand(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{})

	t.Log("Ctrl-C aborts the job")
	g.limit(1)
	command := a.start(lab.Binary, "migrate", g.name, b.name, "--json")
	g.awaitPages(command, "")
	command.Signal(syscall.SIGINT)
	if stopped, printed := g.stays(command), command.Report(); printed.Status != report.Failed || printed.ID != stopped.ID {
		t.Errorf("the report of an aborted migration: %+v", printed)
	}

	t.Log("a terminal shows a bar")
	lab.NeedProgram(t, "script")
	command = a.start("script", "--quiet", "--return", "--flush", "/dev/null", "--command", lab.Binary+" migrate --channels 1 "+g.name+" hostb")
	bar := regexp.MustCompile(`\[#+ +\] +[\d.]+ MiB +[\d.]+ .iB/s +pass 1 +\d+s to go`)
	lab.Eventually(t, "a bar", func() bool { return bar.MatchString(command.Output()) || command.Exited() })
	g.hurry()
	g.placedDirectly(g.arrives(command))
	lab.Contains(t, command.Output(), "[#", "of shared memory", "peer hostb", "Migration completed", "staged")

	t.Log("--json prints the daemon's report, and --persistent defines the domain")
	g.hurry()
	command = b.start(lab.Binary, "migrate", g.name, "HostA", "--json", "--persistent", "--auto-converge", "--channels", "3")
	if r, printed := g.arrives(command), command.Report(); printed.ID != r.ID || printed.Status != report.Completed || printed.BytesDirect != r.BytesDirect {
		t.Errorf("the reports differ:\n%+v\n%+v", printed, r)
	}
	lab.Contains(t, a.run("virsh", "list", "--persistent", "--name"), g.name)

	t.Log("a domain that is lost is not said to be the source's")
	g.limit(1)
	earlier := b.latest(g).ID
	command = a.start(lab.Binary, "migrate", g.name, b.name)
	g.awaitPages(command, earlier)
	g.kill(a)
	command.Expect(3, "virsh domstate")
}

func TestTheMigrateCommandChecksFirst(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{backing: privateFile})
	refused := func(code int, domain, peer string, parts ...string) {
		t.Helper()
		a.start(lab.Binary, "migrate", domain, peer).Expect(code, parts...)
	}
	refused(2, g.name, "hostaa", `did you mean "hostb"`)
	refused(2, g.name, a.name, "is this host")
	refused(1, "absent", b.name, "no such domain", "virsh list")
	b.serve("name: other", "peers: [hosta]")
	refused(1, g.name, b.name, `calls itself "other"`, "was not started")
	b.daemon.Kill()
	refused(1, g.name, b.name, "connection refused", "was not started", "its memory is not shared", "<access mode='shared'/>")
	b.serve()
	a.daemon.Kill()
	refused(1, g.name, b.name, "the daemon does not answer", "was not started")
	if g.log(b) != "" {
		t.Error("libvirt has begun a migration")
	}
}

func TestStatusAndMetricsFollowAMigration(t *testing.T) {
	a, b := hosts(t)
	lab.Contains(t, a.run(lab.Binary, "status"), "hosta: qrdma-proxy", "no migrations")
	lab.Contains(t, a.run(lab.Binary, "status", "--json"), `"migrations":[]`)
	watch := b.start(lab.Binary, "status", "--watch", "--json")
	g := a.boot(spec{})
	virsh := g.startSlowly()

	var status daemon.Status
	lab.Check(t, json.Unmarshal([]byte(a.run("env", "-u", "QRDMA_CONFIG", lab.Binary, "status", "--json")), &status))
	if len(status.Migrations) != 1 {
		t.Fatalf("status: %+v", status)
	}
	live := status.Migrations[0]
	if live.Status != report.Running || live.Guest != g.name || live.Rate == 0 || live.Pass != 1 {
		t.Errorf("the live migration: %+v", live)
	}
	lab.Contains(t, b.run(lab.Binary, "status"), live.ID, g.name, "from hosta", "running", "staged 32 MiB")
	lab.Eventually(t, "--watch to show it", func() bool { return strings.Contains(watch.Output(), `"status":"running"`) })
	during := b.metrics()

	g.hurry()
	r := g.arrives(virsh)
	lab.Contains(t, a.run(lab.Binary, "status"), live.ID, "to hostb", "completed")
	lab.Eventually(t, "--watch to show the end", func() bool { return strings.Contains(watch.Output(), `"status":"completed"`) })
	watch.Signal(syscall.SIGINT)
	watch.Expect(0)
	g.logsSay(r, "migration started")
	g.logsSay(r, "domain="+g.name)

	after := b.metrics()
	for name, want := range map[string][2]uint64{
		`qrdma_migrations_active{role="destination"}`:                   {1, 0},
		`qrdma_migrations_active{role="source"}`:                        {0, 0},
		`qrdma_migrations_total{result="completed",role="destination"}`: {0, 1},
		`qrdma_migrations_total{result="failed",role="destination"}`:    {0, 0},
		`qrdma_migrations_total{result="unknown",role="destination"}`:   {0, 0},
		`qrdma_reconnects_total{role="destination"}`:                    {0, 0},
		`qrdma_pinned_bytes`: {0, 0},
	} {
		if _, exists := after[name]; !exists || during[name] != float64(want[0]) || after[name] != float64(want[1]) {
			t.Errorf("%s went from %v to %v, not %v", name, during[name], after[name], want)
		}
	}
	const direct = `qrdma_bytes_total{kind="direct",role="destination"}`
	if during[direct] == 0 || during[direct] >= after[direct] || after[direct] != float64(r.BytesDirect) {
		t.Errorf("%s went from %v to %v, for %d bytes", direct, during[direct], after[direct], r.BytesDirect)
	}
}

// examine runs doctor, and checks that each finding which is not ok has a remedy.
func (h *host) examine(code int, flags ...string) doctor.Findings {
	h.t.Helper()
	p := h.start(append([]string{lab.Binary, "doctor", "--json"}, flags...)...)
	p.Expect(code)
	var output struct{ Findings doctor.Findings }
	lab.Check(h.t, json.Unmarshal([]byte(p.Output()), &output))
	for _, f := range output.Findings {
		if (f.Result == doctor.OK) != (f.Remedy == "") {
			h.t.Errorf("finding: %+v", f)
		}
	}
	return output.Findings
}

func finds(t *testing.T, findings doctor.Findings, check, result, text string) {
	t.Helper()
	if !slices.ContainsFunc(findings, func(f doctor.Finding) bool {
		return f.Check == check && f.Result == result && strings.Contains(f.Detail+f.Remedy, text)
	}) {
		t.Errorf("no %q of %s with %q in %+v", result, check, text, findings)
	}
}

func TestDoctor(t *testing.T) {
	const limited = "<memtune><soft_limit unit='GiB'>1</soft_limit></memtune>"
	a, b := hosts(t)
	shared := a.boot(spec{backing: "<source type='memfd'/>"})
	unshared := a.boot(spec{backing: privateFile})
	lazy := a.boot(spec{more: limited})
	immediate := a.boot(spec{backing: memfd + "<allocation mode='immediate'/>", more: limited})
	f := a.examine(0, "--peer", b.name)
	finds(t, f, "server certificate", doctor.OK, "hosta")
	finds(t, f, "client certificate", doctor.OK, "hosta")
	finds(t, f, "libvirt", doctor.OK, "version")
	finds(t, f, "daemon", doctor.OK, "named hosta")
	finds(t, f, "conformance", doctor.OK, "on all lanes")
	finds(t, f, "rate", doctor.OK, "bit/s on one lane")
	finds(t, f, "domain "+shared.name, doctor.OK, "32 MiB of shared memory")
	finds(t, f, "domain "+unshared.name, doctor.Warn, "<access mode='shared'/>")
	finds(t, f, "domain "+lazy.name, doctor.Warn, "<allocation mode='immediate'/>")
	finds(t, f, "domain "+immediate.name, doctor.OK, "shared memory")
	lab.Contains(t, a.run(lab.Binary, "doctor"), "remedy: add <allocation mode='immediate'/>")
	for _, g := range []*guest{shared, immediate} { // what it calls ok is so
		g.placedDirectly(g.migrate())
	}

	t.Log("the hosts have no RDMA device, and the limit that counts is the daemon's")
	b.serve("transport: auto")
	a.restart("prlimit", "--memlock=1048576")
	f = a.examine(0, "--transport", "auto", "--peer", b.name)
	finds(t, f, "rdma", doctor.Warn, "migrations use TCP")
	finds(t, f, "peer hostb", doctor.Warn, "RDMA is not used")
	finds(t, f, "locked memory", doctor.Warn, "the daemon may pin only 1.0 MiB")
	finds(t, a.examine(1, "--transport", "rdma"), "rdma", doctor.Fail, "rdma link")

	t.Log("what is broken fails")
	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/other", "--days", "5", a.name)
	f = a.examine(1, "--tls-dir", a.dir+"/other/hosta", "--peer", b.name, "--libvirt-socket", a.dir+"/absent", "--socket-dir", a.dir)
	finds(t, f, "server certificate", doctor.Warn, "expires")
	finds(t, f, "peer hostb", doctor.Fail, "this side's CA")
	finds(t, f, "libvirt", doctor.Fail, "start libvirtd")
	finds(t, f, "daemon", doctor.Fail, "systemctl start")
	lab.Check(t, os.Remove(a.tlsDir()+"/client-key.pem"))
	finds(t, a.examine(1), "client certificate", doctor.Fail, "qrdma-proxy certs")
}
