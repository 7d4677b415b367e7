package libvirt_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestAReloadDoesNotDisturbAMigration(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{})
	virsh := g.startSlowly("--parallel")

	a.reload("the old settings stay", "max-migration: 1")
	a.reload("reloaded", "peers: [{name: hostc, address: 'hostb:1'}]")
	_, added := os.Stat(a.path("/run/qrdma/hostc/sock"))
	if _, removed := os.Stat(a.path("/run/qrdma/hostb/sock")); added != nil || removed == nil {
		t.Errorf("the sockets do not follow the peers: %v, %v", added, removed)
	}
	lab.Check(t, os.RemoveAll(a.dir+"/pki"))
	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/pki", a.name, b.name) // by another CA
	b.reload("reloaded")
	lab.Contains(t, a.run(lab.Binary, "status"), "running")
	g.hurry()
	if r := g.arrives(virsh); r.Reconnects != 0 {
		t.Errorf("the link was broken: %+v", r)
	}

	lab.Contains(t, g.isRefused(), "certificate") // hosta still has the old ones
	a.reload("reloaded")
	g.migrate()
	g.migrate()
}

func TestSIGTERMDrains(t *testing.T) {
	a, b := hosts(t)
	first, second := a.boot(spec{}), b.boot(spec{})
	virsh := first.startSlowly()
	b.daemon.Signal(syscall.SIGTERM)
	b.daemon.AwaitLog("draining migrations=1")
	lab.Contains(t, b.run(lab.Binary, "status"), "draining")
	lab.Contains(t, second.isRefused(), "shutting down")
	a.start(lab.Binary, "migrate", first.name, b.name).Expect(1, "shutting down", "was not started")
	first.hurry()
	virsh.Expect(0)
	first.runsOn(b)
	b.daemon.Expect(0, "migration completed")
	if left, _ := filepath.Glob(b.path("/run/qrdma/*/sock")); len(left) > 0 {
		t.Errorf("sockets are left: %v", left)
	}

	t.Log("a second signal aborts")
	b.restart()
	virsh = first.startSlowly()
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.AwaitLog("draining migrations=1")
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.Expect(0)
	lab.Contains(t, first.stays(virsh).Error, "the daemon is stopping")
}

func TestNoSIGTERMAbortsPostcopy(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{more: asRoot})
	virsh := g.startPostcopy()
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.AwaitLog("draining migrations=1")
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.AwaitLog("the migration goes on")
	g.hurryPostcopy()
	virsh.Expect(0)
	g.runsOn(b)
	a.daemon.Expect(0, "migration completed")
}

func TestSystemdIsToldWhenTheDaemonIsReady(t *testing.T) {
	a, _ := idleHosts(t)
	systemd, err := net.ListenPacket("unixgram", a.dir+"/notify")
	lab.Check(t, err)
	defer systemd.Close()
	lab.Check(t, systemd.SetDeadline(time.Now().Add(lab.Patience)))
	hear := func(want string) {
		t.Helper()
		message := make([]byte, 100)
		n, _, err := systemd.ReadFrom(message)
		if lab.Check(t, err); string(message[:n]) != want {
			t.Fatalf("systemd is told %q, not %q", message[:n], want)
		}
	}
	a.daemon = a.start("env", "NOTIFY_SOCKET="+a.dir+"/notify", lab.Binary, "serve")
	hear("READY=1")
	a.status()
	a.daemon.Signal(syscall.SIGTERM)
	hear("STOPPING=1")
	a.daemon.Expect(0)
}

func TestSocketsBelongToQEMUsUser(t *testing.T) {
	a, _ := hosts(t)
	qemu, err := user.Lookup("libvirt-qemu")
	if err != nil {
		qemu, err = user.Lookup("qemu")
	}
	lab.Check(t, err)
	has := func(path, want string) {
		t.Helper()
		if got := strings.TrimSpace(a.run("stat", "--format", "%u:%g %a", "/run/qrdma/"+path)); got != want {
			t.Errorf("%s has %s, not %s", path, got, want)
		}
	}
	has("hostb/sock", qemu.Uid+":0 600")
	has("hostb/disks", qemu.Uid+":0 600")
	has("hostb", "0:0 755")
	has("hosta", qemu.Uid+":0 755")
	has("control.sock", "0:0 660")
	a.reload("reloaded", "socket-owner: '1234:4321'", "socket-mode: '0660'")
	has("hostb/sock", "1234:4321 660")
	has("hosta", "1234:4321 755")
	a.reload("no user or group", "socket-owner: no-such-user")
}

func TestAnIdleDaemonSleeps(t *testing.T) {
	a, b := hosts(t, "metrics-listen:")
	if ports := a.run("ss", "--listening", "--tcp", "--numeric"); strings.Count(ports, "192.0.2.1:") != 2 {
		t.Errorf("the daemon and libvirt do not listen on just one port each:\n%s", ports)
	}
	g := a.boot(spec{})
	g.migrate()
	wakeups := func() (sum int) {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", b.daemon.PID()))
		for _, thread := range threads {
			text, _ := os.ReadFile(thread)
			_, rest, _ := strings.Cut(string(text), "\nvoluntary_ctxt_switches:")
			n, err := strconv.Atoi(strings.Fields(rest)[0])
			lab.Check(t, err)
			sum += n
		}
		return sum
	}
	// The clock is the guest's: ten sweeps take it more than half a second.
	lab.Eventually(t, "a stretch without a wakeup", func() bool {
		before := wakeups()
		for range 5 {
			lab.AwaitGuest(t, b.path(g.serial()))
		}
		return wakeups() == before
	})
	if shared := b.daemon.Memory("RssShmem"); shared != 0 {
		t.Errorf("the daemon still maps %d bytes of the guest", shared)
	}
}

// ask opens a session as the host's daemon would, and returns the peer's refusal.
func (h *host) ask(uuid string) string {
	h.t.Helper()
	return h.refusalOf(rdmaproto.Hello{GuestUUID: uuid})
}

func (h *host) refusalOf(hello rdmaproto.Hello) string {
	h.t.Helper()
	hello.ID = report.NewID()
	c := config.Config{Name: h.name, TLSDir: h.tlsDir(), Transport: session.TCP}
	client, err := c.Client()
	lab.Check(h.t, err)
	address := h.peer.name + ":49300"
	settings := client(address)
	settings.Dial = func(context.Context, string) (net.Conn, error) { return h.dial(h.peer.address()) }
	s, err := session.Dial(h.t.Context(), settings, address, hello, slog.New(slog.DiscardHandler))
	if err == nil {
		s.Close()
		h.t.Fatalf("a session for %+v was admitted", hello)
	}
	return err.Error()
}

func (g *guest) uuidText() string {
	u := g.uuid
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

func TestAPeerReachesOnlyADomainThatWaitsOnTheDaemonsSocket(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{})
	g.migrate()
	for _, name := range []string{"", g.name, "/run/qrdma/hostb/sock", "../" + g.name, "00000000-0000-0000-0000-000000000001"} {
		lab.Contains(t, a.ask(name), "no such domain")
	}

	t.Log("a guest that runs, or is paused")
	lab.Contains(t, a.ask(g.uuidText()), "is not waiting for a migration")
	b.run("virsh", "suspend", g.name)
	lab.Contains(t, a.ask(g.uuidText()), "is not waiting for a migration")
	b.run("virsh", "resume", g.name)
	g.runsOn(b)

	t.Log("a guest that waits on another socket")
	const elsewhere = "/dev/shm/elsewhere"
	listener, err := net.Listen("unix", b.path(elsewhere))
	lab.Check(t, err)
	defer listener.Close()
	virsh := b.start("virsh", "migrate", "--live", g.name, a.libvirtURI(), "--migrateuri", "unix://"+elsewhere)
	lab.Check(t, listener.(*net.UnixListener).SetDeadline(time.Now().Add(lab.Patience)))
	conn, err := listener.Accept()
	lab.Check(t, err)
	if !g.is(a, libvirt.DomainPaused) {
		t.Fatal("the destination does not wait")
	}
	lab.Contains(t, b.ask(g.uuidText()), "does not listen for a migration on /run/qrdma/hosta/sock")
	lab.Check(t, conn.Close())
	virsh.Expect(1)
	g.runsOn(b)

	t.Log("a guest that is arriving, or leaving")
	virsh = g.startSlowly()
	lab.Contains(t, b.ask(g.uuidText()), "in another migration")
	lab.Contains(t, a.ask(g.uuidText()), "is not waiting for a migration")
	g.hurry()
	virsh.Expect(0)
	g.runsOn(a)
}

func TestOnlyADomainsOwnQEMUCanSendIt(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{})
	self, err := os.Executable()
	lab.Check(t, err)
	a.run(self, "-uuid", g.uuidText())
	a.daemon.AwaitLog("is not a domain of this host's libvirt")
	if status := b.status(); len(status.Migrations) != 0 {
		t.Errorf("the peer has heard of it: %+v", status)
	}
}

// With -uuid, the test program poses as a domain's QEMU until the daemon hangs up.
func poseAsQEMU() error {
	conn, err := net.Dial("unix", "/run/qrdma/hostb/sock")
	if err == nil {
		_, err = conn.Write([]byte("QEVM"))
	}
	if err == nil {
		_, err = io.Copy(io.Discard, conn)
	}
	return err
}
