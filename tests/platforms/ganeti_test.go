package platforms_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The steps are those of Ganeti's master, and each is a call of Debian's unmodified hypervisor code.
func TestGanetiMigratesThroughTheDaemons(t *testing.T) {
	lab.Long(t)
	t.Parallel()
	code, kvm := lab.Item(t, "ganeti")+"/usr/share/ganeti/3.0", lab.NeedProgram(t, "qemu-system-x86_64")
	a, b := plainHosts(t, "")
	inClear := b.count("8102")
	lab.Check(t, os.WriteFile(a.dir+"/bios", lab.Restless.Image(), 0o644))
	step := func(h *host, arguments ...string) string {
		t.Helper()
		script := filepath.Join(lab.Root(), "tests/platforms/testdata/ganeti_node.py")
		return strings.TrimSpace(h.run(append([]string{"env", "PYTHONPATH=" + code, "/usr/bin/python3", "-B", script, kvm, a.dir}, arguments...)...))
	}
	for _, h := range []*host{a, b} {
		h.run("mount", "-t", "tmpfs", "tmpfs", "/var/log")
		t.Cleanup(func() { step(h, "stop") })
	}
	step(a, "start")
	lab.AwaitGuest(t, a.path("/run/serial"))
	info := step(a, "info")
	step(b, "accept", info, b.migrationIP)
	step(a, "migrate", b.migrationIP)
	lab.Eventually(t, "the migration to complete", func() bool { return step(a, "status") == "completed" })
	step(b, "finalize-destination", info)
	step(a, "finalize-source")

	lab.AwaitGuest(t, b.path("/run/serial"))
	a.carried(1, "web.example.org")
	b.carried(1, "web.example.org")
	if inClear() > 0 || strings.Contains(a.daemon.Log(), "may have said completed") {
		t.Errorf("%d bytes have gone past the daemons, or QEMU has not waited", inClear())
	}
}
