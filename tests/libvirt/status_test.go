package libvirt_test

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// terminal is a tmux window of 80 by 24.
type terminal struct {
	on     *host
	socket string
}

func (h *host) openTerminal(command string) terminal {
	h.t.Helper()
	s := terminal{h, h.dir + "/tmux"}
	server := h.start(lab.NeedProgram(h.t, "tmux"), "-S", s.socket, "-f", os.DevNull, "-u", "-D")
	lab.Eventually(h.t, "tmux to start", func() bool {
		_, err := os.Stat(s.socket)
		return err == nil || server.Exited()
	})
	h.run("tmux", "-S", s.socket, "new-session", "-d", "-x", "80", "-y", "24", command+"; exec cat")
	return s
}

// await returns the screen once it matches a pattern.
func (s terminal) await(pattern string) (shown string) {
	t := s.on.t
	t.Helper()
	matches := regexp.MustCompile(pattern).MatchString
	defer func() {
		if !matches(shown) {
			t.Log("the terminal shows:\n" + shown)
		}
	}()
	lab.Eventually(t, "the terminal to show "+pattern, func() bool {
		shown = s.on.run("tmux", "-S", s.socket, "-u", "capture-pane", "-p")
		return matches(shown)
	})
	return shown
}

// rememberMany gives the host's daemon more history than a screen holds.
func (h *host) rememberMany() {
	h.t.Helper()
	const one = `{"id":"old","role":"source","peer":"hostb","guest":"earlier","status":"completed","phase":"done","total_ms":1200},`
	lab.Check(h.t, os.MkdirAll(h.path("/run/qrdma"), 0o755))
	history := `{"version":1,"data":[` + strings.TrimSuffix(strings.Repeat(one, 40), ",") + "]}"
	lab.Check(h.t, os.WriteFile(h.path("/run/qrdma/history.json"), []byte(history), 0o600))
}

func TestAGuestThatDoesNotConvergeIsShownAsSuch(t *testing.T) {
	a, b := idleHosts(t)
	a.rememberMany()
	b.serve(redirectOn)
	a.serve(redirectOn)
	g := a.boot(spec{backing: plain})
	screen := a.openTerminal(lab.Binary + " status --watch")
	g.allowDowntime(1)
	virsh := g.startSlowly()

	t.Log("the first pass has an end, and QEMU's cap holds it back")
	for _, h := range []*host{a, b} {
		lab.Eventually(t, h.name+" to tell the time left", func() bool {
			r := h.latest(g)
			return r.Pass == 1 && r.EtaMS != nil && *r.EtaMS > 5000 && *r.RemainingBytes > noiseSize/2 && r.LimitedBy == report.ByCap
		})
	}

	g.prolong()
	shown := screen.await(`\Ahosta: .*1 of 1 peers redirected\nDOMAIN .*\n` + g.name + ` +to hostb +placing .*not converging\n +[▁-█]{3,} +pass \d+, dirty [1-9].*\n.*allow a downtime of \d+ ms`)
	t.Log(shown)
	lab.Contains(t, shown, "ENDED", "earlier")
	for h, role := range map[*host]string{a: report.Source, b: report.Destination} {
		lab.Eventually(t, h.name+" to say that it does not converge", func() bool {
			r := h.latest(g)
			converging, exists := h.metrics()[fmt.Sprintf(`qrdma_migration_converging{domain=%q,role=%q}`, g.name, role)]
			return r.NotConverging && r.EtaMS == nil && r.DirtyRate > 0 && strings.Contains(r.Advice, "auto-converge") && exists && converging == 0
		})
		h.daemon.AwaitLog("WARN.*not converging.*auto-converge")
	}

	g.hurry()
	r := g.arrives(virsh)
	if r.NotConverging || r.Advice != "" || r.EtaMS != nil {
		t.Errorf("the report of a migration that has ended still looks ahead: %+v", r)
	}
	screen.await(`\Ahosta: .*\n\nENDED.*\n` + g.name + ` +to hostb +completed +\S+s +\S+s`)

	t.Log("the history outlives the daemon, and a typo does not stop status")
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.Expect(0)
	a.restart()
	a.configure("redirekt: true")
	status := a.start(lab.Binary, "status")
	status.Expect(0, `unknown key "redirekt"`)
	lab.Contains(t, status.Output(), r.ID, "completed")
}

func TestAnOutageIsShownWhileItLasts(t *testing.T) {
	a, _ := idleHosts(t)
	wire := a.wire()
	g := a.boot(spec{})
	virsh := g.startSlowly()
	wire.SetDown(true)
	outage := fmt.Sprintf(`qrdma_migration_outage_seconds{domain=%q,role="source"}`, g.name)
	lab.Eventually(t, "the outage to show", func() bool { return a.latest(g).OutageMS > 0 && a.metrics()[outage] > 0 })
	lab.Contains(t, a.run(lab.Binary, "status"), "link down")
	wire.SetDown(false)
	g.hurry()
	if r := g.arrives(virsh); r.OutageMS != 0 || r.Reconnects == 0 {
		t.Errorf("the report: %+v", r)
	}
}
