package libvirt_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// service is another program's on a migration port. It speaks first, as NBD does: it tells each
// client that client's address, and then repeats what it is sent.
func (h *host) service(port string) {
	listener := h.listen(":" + port)
	h.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				fmt.Fprintln(conn, conn.RemoteAddr())
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
}

// client connects to the peer's service as root, and checks that the service sees that very socket.
// Keepalive and all else of TCP then hold from end to end.
func (h *host) client(port string) (echoes func(text string)) {
	t := h.t
	t.Helper()
	conn, err := h.dial(net.JoinHostPort(h.peer.ip(), port))
	lab.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	lines := bufio.NewReader(conn)
	hears := func(want string) {
		t.Helper()
		if got, err := lines.ReadString('\n'); got != want+"\n" {
			t.Fatalf("the client got %.40q, %v, and not %.40q", got, err, want)
		}
	}
	hears(conn.LocalAddr().String())
	return func(text string) {
		t.Helper()
		_, err := fmt.Fprintln(conn, text)
		lab.Check(t, err)
		hears(text)
	}
}

func TestAnotherProgramsConnectionNeverPassesThroughTheDaemon(t *testing.T) {
	a, b := idleHosts(t)
	a.run("nft", "table inet own { chain out { type filter hook output priority 0; tcp dport 49201 reject with icmpx admin-prohibited; }; }")
	own := a.run("nft", "list", "ruleset")
	b.serve(redirectOn)
	a.serve(redirectOn)
	b.service("49200")
	b.service("4444")
	refusals := func() {
		t.Helper()
		for port, want := range map[string]error{"49202": syscall.ECONNREFUSED, "49201": syscall.EHOSTUNREACH} {
			if _, err := a.dial(net.JoinHostPort(b.ip(), port)); !errors.Is(err, want) {
				t.Errorf("port %s gives %v, not %v", port, err, want)
			}
		}
	}
	first := a.client("49200")
	first("QEVM") // a part of the magic is not a migration
	refusals()

	t.Log("while a migration is under way")
	g := a.boot(spec{more: asRoot})
	virsh := g.startSlowly()
	second, third := a.client("49200"), a.client("4444")
	refusals()
	g.hurry()
	g.arrives(virsh)

	t.Log("what a connection carries later on is not looked at")
	second(strings.Repeat("x", 512))
	second("QEVM\x00\x00\x00\x03")

	t.Log("while either daemon is down, and after a restart")
	b.stop()
	a.client("49200")("new")
	a.stop()
	a.client("49200")("new")
	refusals()
	a.restart()
	for _, echoes := range []func(string){first, second, third} {
		echoes("still here")
	}
	if log := a.daemon.Log() + b.daemon.Log(); strings.Contains(log, "refused:") {
		t.Error("a daemon has taken the service for a migration")
	}

	a.stop()
	a.run(lab.Binary, "guard", "--lift")
	if now := a.run("nft", "list", "ruleset") + a.run("ip", "rule", "list", "table", "49300"); now != own {
		t.Errorf("the rules were\n%s\nand are now\n%s", own, now)
	}
}

// Not even a frozen daemon holds it, and not even a migration's first bytes reset it.
func TestAnotherUsersConnectionIsNeverTouched(t *testing.T) {
	a, b := hosts(t, redirectOn)
	asNobody := []string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"}
	server := b.start(append(asNobody, lab.NeedProgram(t, "socat"), "-d", "-d", "TCP4-LISTEN:49200,fork,reuseaddr", "EXEC:cat")...)
	server.AwaitLog("listening")
	const magic = "QEVM\x00\x00\x00\x03"
	lab.Check(t, os.WriteFile(a.dir+"/magic", []byte(magic), 0o644))
	a.run("nft", "table inet own { chain out { type filter hook output priority -460; tcp dport 49200 tcp flags syn counter; }; }")
	a.daemon.Signal(syscall.SIGSTOP)
	server.Signal(syscall.SIGSTOP) // a connection has no user until it is accepted
	client := a.start(append(asNobody, "sh", "-c", "socat -t 60 - TCP4:hostb:49200 <"+a.dir+"/magic")...)
	lab.Eventually(t, "the client to have sent all", func() bool {
		return client.Exited() || b.run("ss", "--tcp", "--no-header", "state", "close-wait", "sport", "49200") != ""
	})
	server.Signal(syscall.SIGCONT)
	if client.Expect(0); client.Output() != magic {
		t.Errorf("the client got %q", client.Output())
	}
	lab.Contains(t, a.run("nft", "list table inet own"), "packets 1 ") // a SYN that is held comes again
}

func TestAPostcopyThatIsLeftToPlainQEMUOutlivesTheDaemon(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn, trusted)
	g := a.boot(spec{more: asRoot})
	b.stop()
	virsh := g.startMigration("--postcopy", "--postcopy-bandwidth", "1", "--bandwidth", "1")
	lab.Contains(t, a.awaitRow(g, "").Error, "QEMU sends it alone")
	a.run("virsh", "migrate-postcopy", g.name)
	lab.Eventually(t, "postcopy", func() bool { return g.is(b, libvirt.DomainRunning) })
	a.stop()
	a.restart()
	a.daemon.Kill()
	g.hurryPostcopy()
	virsh.Expect(0)
	g.runsOn(b)
}

// The guest's serial port stands for a network disk: QEMU itself makes the connection, as it would for a migration.
func TestAMigratingQEMUsOtherConnectionsPass(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	listener := b.listen(":49200").(*net.TCPListener)
	defer listener.Close()
	g := a.boot(spec{devices: "<serial type='tcp'><source mode='connect' host='hostb' service='49200'><reconnect enabled='yes' timeout='1'/></source></serial>"})
	virsh := g.startSlowly()
	for range 3 { // the first is from the boot, and the second from the QEMU at the destination
		conn, err := listener.Accept()
		lab.Check(t, err)
		if from := conn.RemoteAddr().String(); strings.HasPrefix(from, a.ip()) {
			lab.Contains(t, a.run("ss", "--tcp", "--numeric", "--processes", "src", from), "qemu")
			lab.Check(t, conn.Close())
		} else {
			defer conn.Close()
		}
	}
	g.hurry()
	g.placedDirectly(g.arrives(virsh))
}
