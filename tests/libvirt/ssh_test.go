package libvirt_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func (h *host) home() string { return filepath.Join(h.dir, "home-"+h.name) }

// serveSSH gives the host's root a home in the test's folder, with a key that all hosts take, and starts a real sshd.
func (h *host) serveSSH() {
	t, key := h.t, h.dir+"/key"
	t.Helper()
	if _, err := os.Stat(key); err != nil {
		lab.Run(t, lab.NeedProgram(t, "ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
	}
	lab.Run(t, "install", "-D", "-m", "600", key, h.home()+"/.ssh/id_ed25519")
	h.knows("hosta,hostb,hostc")
	users, err := os.ReadFile("/etc/passwd")
	lab.Check(t, err)
	_, others, _ := strings.Cut(string(users), "\n")
	lab.Check(t, os.WriteFile(h.home()+"/passwd", fmt.Appendf(nil, "root:*:0:0::%s:/bin/sh\n%ssshd:*:65533:65533::/:/bin/false\n", h.home(), others), 0o644))
	h.run("mount", "--bind", h.home()+"/passwd", "/etc/passwd")
	t.Cleanup(func() { h.run("umount", "--lazy", "/etc/passwd") })
	lab.Check(t, os.MkdirAll(h.path("/run/sshd"), 0o755))
	item := lab.Item(t, "sshd")
	h.start("env", "LD_LIBRARY_PATH="+item+"/usr/lib/x86_64-linux-gnu", item+"/usr/sbin/sshd", "-De", "-f", os.DevNull, "-h", key,
		"-o", "AuthorizedKeysFile="+key+".pub", "-o", "StrictModes=no", "-o", "PidFile=none").AwaitLog("listening")
}

// knows sets the hosts whose key root has.
func (h *host) knows(names string) {
	h.t.Helper()
	public, err := os.ReadFile(h.dir + "/key.pub")
	lab.Check(h.t, err)
	lab.Check(h.t, os.WriteFile(h.home()+"/.ssh/known_hosts", append([]byte(names+" "), public...), 0o600))
}

func TestAMaintenanceOverSSH(t *testing.T) {
	a, b := hosts(t, redirectOn, "peers: [hosta, hostb]")
	a.serveSSH()
	b.serveSSH()
	g := a.boot(spec{}).define(true)
	first := g.standing()

	a.knows("nobody")
	a.startEvacuation("--dry-run").Expect(1, "Host key verification failed", "known_hosts", "nothing was started")
	finds(t, a.examine(0, "--peer", b.name), "libvirt of hostb", doctor.Warn, "Host key verification failed")
	a.knows(b.name)
	summaryOf(t, a.batch("evacuate", b.name), 0)
	g.stands(b, first)

	t.Log("the way back is the peer's own, and a dry run tries it")
	b.knows("nobody")
	if d := summaryOf(t, a.batch("restore", "--dry-run"), 1)[g.name]; d.Status != migrate.Left {
		t.Errorf("the summary: %+v", d)
	} else {
		lab.Contains(t, d.Reason, "the libvirt of hostb does not reach that of hosta", "Host key verification failed", "as root on hostb")
	}
	b.knows(a.name)
	summaryOf(t, a.batch("restore"), 0)
	g.stands(a, first)
}
