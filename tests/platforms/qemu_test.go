package platforms_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The range has the ports of VNC's first displays.
const plainPorts = "5900-5999"

func plainHosts(t *testing.T, settings string) (a, b *host) {
	a, b = newHosts(t)
	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/pki", a.name, b.name)
	for _, h := range []*host{a, b} {
		h.run("cp", "-r", h.dir+"/pki/"+h.name, "/etc/qrdma/pki")
		h.write("/etc/qrdma/qrdma.yaml", "platform: qemu\npeers: [hosta, hostb]\nredirect: true\ntransport: tcp\n"+settings)
		h.serve()
	}
	return a, b
}

func inet(host, port string) lab.Args { return lab.Args{"type": "inet", "host": host, "port": port} }

func exportOnPort(vm *lab.VM, host, port, name string) {
	export(vm, lab.Args{"type": "inet", "data": lab.Args{"host": host, "port": port}}, name)
}

func TestAPlainQEMUIsCarriedWithItsDisk(t *testing.T) {
	t.Parallel()
	a, b := plainHosts(t, "redirect-ports: "+plainPorts)
	inClear, data := b.count(plainPorts), diskData()
	from := a.small(append(a.disk(data), "-name", "web,debug-threads=on")...).Boot(t)
	to := b.small(append(b.disk(nil), "-name", "guest=web")...).Start(t, "-S", "-incoming", "tcp:"+b.migrationIP+":5950")
	exportOnPort(to, b.migrationIP, "5951", "any name")
	lab.Check(t, mirror(t, from, inet(b.migrationIP, "5951"), "any name"))
	from.Do("migrate", lab.Args{"uri": "tcp:" + b.migrationIP + ":5950"})
	from.AwaitMigration("completed")
	endMirror(t, from)
	to.Do("nbd-server-stop", nil)
	lab.Arrived(t, from, to)
	b.hasDisk(data)
	for _, h := range []*host{a, b} {
		if r := h.carried(1, "web"); r.BytesDisk < diskSize || len(h.status().Migrations) != 1 {
			t.Errorf("%s does not have one row with the disk: %+v", h.name, h.status().Migrations)
		}
	}
	if inClear() > 0 || strings.Contains(a.daemon.Log(), "may have said completed") {
		t.Errorf("%d bytes have gone past the daemons, or QEMU has not waited", inClear())
	}
	lab.Contains(t, a.run(lab.Binary, "doctor", "--peer", b.name), "qemu, whose migrations use the ports "+plainPorts, "migrations reach the daemon")
	a.start(lab.Binary, "evacuate", b.name).Expect(2, "needs libvirt")
}

func TestAnotherUsersQEMUIsCarriedWithMultifdAndKeptFromTheClear(t *testing.T) {
	t.Parallel()
	a, b := plainHosts(t, "redirect-ports: "+plainPorts)
	inClear := b.count(plainPorts)
	asNobody := func(h *host) lab.Guest {
		g := h.small()
		g.Prefix = append(g.Prefix, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
		return g
	}
	await := func() *lab.VM {
		to := asNobody(b).Await(t)
		to.Enable("multifd", "return-path")
		to.Do("migrate-incoming", lab.Args{"uri": "tcp:0.0.0.0:5950"})
		return to
	}
	t.Log("the daemon has never seen that user")
	a.daemon.Kill()
	from, to := asNobody(a).Boot(t), await()
	from.Do("migrate", lab.Args{"uri": "tcp:hostb:5950"})
	from.AwaitMigration("failed")
	if from.AwaitRunning(); inClear() > handshakes {
		t.Errorf("%d bytes have crossed in the clear", inClear())
	}
	to.Kill()

	a.serve()
	a.row(1, report.Refused, "while the daemon was not running")
	to = await()
	from.Enable("multifd", "return-path")
	from.Do("migrate", lab.Args{"uri": "tcp:hostb:5950"})
	lab.Arrived(t, from, to)
	a.carried(2, fmt.Sprint("pid-", from.PID()))
}

func TestAPlainQEMUStaysUnlessItIsEncrypted(t *testing.T) {
	t.Parallel()
	a, b := plainHosts(t, "redirect-ports: "+plainPorts)
	inClear := b.count("5900-6000")
	from := a.small(append(a.disk(diskData()), "-name", "web")...).Boot(t)
	try := func(port string) {
		t.Helper()
		to := b.small(b.disk(nil)...).Start(t, "-S", "-incoming", "tcp:0.0.0.0:"+port)
		from.Do("migrate", lab.Args{"uri": "tcp:hostb:" + port})
		from.AwaitMigration("failed")
		from.AwaitRunning()
		to.Kill()
	}
	try("6000")
	a.row(1, report.Refused, "in the clear", "among the redirect-ports")
	b.run(lab.Binary, "cordon")
	try("5950")
	a.row(2, report.Refused, "hostb is cordoned")
	b.daemon.Kill()
	try("5950")
	if r := a.row(3, report.Refused, "connection refused"); r.Guest != "web" {
		t.Errorf("the row does not name the guest: %+v", r)
	}

	t.Log("nor does its disk cross, whatever the export is called")
	b.run(lab.Binary, "guard", "--lift")
	to := b.small(b.disk(nil)...).Start(t, "-S", "-incoming", "tcp:0.0.0.0:5950")
	exportOnPort(to, b.ip, "5951", "any name")
	if mirror(t, from, inet(b.ip, "5951"), "any name") == nil || inClear() > handshakes {
		t.Errorf("the disk was copied, or %d bytes have crossed in the clear", inClear())
	}
}

func TestOnATrustedNetworkAPlainQEMUGoesAloneAndIsRecorded(t *testing.T) {
	t.Parallel()
	a, b := plainHosts(t, "require-encryption: false")
	b.daemon.Kill()
	from, to := a.small("-name", "web").Boot(t), b.small().Start(t, "-S", "-incoming", "tcp:0.0.0.0:8102")
	from.Prolong()
	from.Do("migrate", lab.Args{"uri": "tcp:hostb:8102"})
	if r := a.row(1, report.Bypassed, "QEMU sends it alone", "connection refused"); r.Encrypted || r.Guest != "web" {
		t.Errorf("the row is %+v", r)
	}
	from.Converge()
	lab.Arrived(t, from, to)
}

// asPeer opens a session at a host's daemon, with the other's certificate.
func (h *host) asPeer(hello rdmaproto.Hello) error {
	t, socket := h.t, lab.TempDir(h.t, "")+"/daemon"
	h.start("socat", "-d", "-d", "UNIX-LISTEN:"+socket+",fork", "TCP:127.0.0.1:49300").AwaitLog("listening")
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.AddFlags(flags, config.LinkKeys...)
	lab.Check(t, flags.Parse([]string{"--name=hosta", "--transport=tcp", "--tls-dir=" + h.dir + "/pki/hosta"}))
	settings, err := config.Load(flags, "")
	lab.Check(t, err)
	client, err := settings.Client()
	lab.Check(t, err)
	own := client("hostb:49300")
	own.Dial = func(_ context.Context, _ string) (net.Conn, error) { return net.Dial("unix", socket) }
	hello.ID = report.NewID()
	s, err := session.Dial(t.Context(), own, "hostb:49300", hello, slog.New(slog.DiscardHandler))
	if err == nil {
		s.Abort(rdmaproto.Failure{Cause: "the test is done", SourceKeepsGuest: true})
		s.Close()
	}
	return err
}

func TestAPeerReachesOnlyTheListenersOfAWaitingQEMU(t *testing.T) {
	t.Parallel()
	lab.NeedProgram(t, "socat")
	_, b := plainHosts(t, "redirect-ports: "+plainPorts)
	others := func(display, monitor, serial int) []string {
		return append(b.disk(nil), "-vnc", fmt.Sprintf("0.0.0.0:%d,to=%d", display, display+1),
			"-qmp", fmt.Sprintf("tcp:0.0.0.0:%d,server=on,wait=off", monitor),
			"-chardev", fmt.Sprintf("socket,id=console,host=0.0.0.0,port=%d,server=on,wait=off", serial))
	}
	reaches := func(port uint16, disks bool) bool {
		return b.asPeer(rdmaproto.Hello{Listener: netip.AddrPortFrom(netip.MustParseAddr(b.ip), port), Disks: disks}) == nil
	}
	refuses := func(why string, ports ...uint16) {
		t.Helper()
		for _, port := range ports {
			if reaches(port, false) || reaches(port, true) {
				t.Errorf("a peer reaches port %d %s", port, why)
			}
		}
	}
	b.start("socat", "-d", "-d", "TCP-LISTEN:5901,fork", "OPEN:"+os.DevNull).AwaitLog("listening")
	refuses("of another program", 5901)

	for _, incoming := range []string{"", "defer", "tcp:0.0.0.0:5950"} {
		options := []string{"-S"}
		if incoming != "" {
			options = append(options, "-incoming", incoming)
		}
		// VNC's first port is taken, so it has the second.
		vm := b.small(others(1, 5910, 5911)...).Start(t, options...)
		exportOnPort(vm, b.ip, "5951", "disk")
		if incoming != "tcp:0.0.0.0:5950" {
			refuses("of a QEMU that does not listen for a migration", 5902, 5910, 5911, 5951)
		}
		if incoming == "defer" {
			vm.Do("migrate-incoming", lab.Args{"uri": "tcp:0.0.0.0:5950"})
		}
		if incoming != "" {
			refuses("of a waiting QEMU", 5902, 5910, 5911)
			if reaches(5950, true) || reaches(5951, false) || !reaches(5951, true) || !reaches(5950, false) {
				t.Errorf("with -incoming %s, a peer does not reach just the migration's listener and the NBD server", incoming)
			}
		}
		vm.Kill()
	}
}
