package libvirt_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// QEMU waits for its multifd channels, so the daemon has to close those too.
func TestAParallelMigrationToADaemonThatIsDownFailsWithoutAStall(t *testing.T) {
	// It takes about a second. A channel that is left to time out takes 20.
	const bound = 15 * time.Second
	a, b := hosts(t)
	g := a.boot(spec{})
	b.daemon.Kill()
	// Only a channel that connects after the migration has failed is left waiting. The
	// more channels there are, the likelier that is.
	for _, channels := range []string{"16", "32"} {
		virsh := g.startMigration("--parallel", "--parallel-connections", channels)
		virsh.WaitFor(bound)
		lab.Contains(t, g.staysAs(report.Refused, virsh).Error, "connection refused")
	}
	b.restart()
	g.placedDirectly(g.migrate("--parallel"))
}

// A second SIGTERM aborts each migration that is not in postcopy.
func TestGuestRAMCannotMakeADaemonBelieveInPostcopy(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{backing: privateFile, more: asRoot}) // relayed pages lie among the commands
	const unused = testguest.Base / 16                    // the guest leaves it alone, and QEMU sends it early
	memory, at := g.memory(a)
	defer memory.Close()
	_, err := memory.WriteAt(lab.RunStateMark("running"), at+unused)
	lab.Check(t, err)

	virsh := g.startSlowly("--postcopy")
	lab.Eventually(t, "the page to cross", func() bool { return b.latest(g).BytesRelayed > MiB })
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.AwaitLog("draining migrations=1")
	a.daemon.Signal(syscall.SIGTERM)
	lab.Eventually(t, "the daemon to exit", func() bool {
		if strings.Contains(a.daemon.Log(), "the migration goes on") {
			t.Fatal("the daemon believes that postcopy has begun")
		}
		return a.daemon.Exited()
	})
	a.daemon.Expect(0)
	virsh.Expect(1)
	g.runsOn(a)
}
