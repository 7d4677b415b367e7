package libvirt_test

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/digitalocean/go-libvirt"
	"github.com/digitalocean/go-libvirt/socket/dialers"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const login = `[credentials-lab]
authname=platform@lab
password=secret
[auth-libvirt-default]
credentials=lab
[auth-libvirt-hostb]
credentials=lab
[auth-libvirt-localhost]
credentials=lab
`

// askForLogin sets one of libvirt's ways in to SASL. The caller connects the test anew.
func (h *host) askForLogin(setting, mechanism string) {
	t := h.t
	t.Helper()
	lab.NeedProgram(t, "saslpasswd2")
	const folder = "/var/lib/libvirt/sasl"
	h.run("sh", "-ec", fmt.Sprintf(`mkdir -p %s; cd %[1]s
		printf 'mech_list: %[2]s\nsasldb_path: %[1]s/passwords\n' >libvirt.conf
		echo secret | saslpasswd2 -p -a libvirt -f %[1]s/passwords -u lab platform`, folder, mechanism))
	t.Cleanup(func() { h.run("rm", "-rf", folder, "/etc/libvirt/auth.conf") })
	h.configureLibvirtd(setting+` = "none"`, setting+` = "sasl"`, "SASL_CONF_PATH="+folder)
}

// configureLibvirtd replaces a line of libvirtd.conf until the test ends.
func (h *host) configureLibvirtd(line, replacement string, environment ...string) {
	t := h.t
	t.Helper()
	conf := h.path("/etc/libvirt/libvirtd.conf")
	usual, err := os.ReadFile(conf)
	lab.Check(t, err)
	t.Cleanup(func() {
		lab.Check(t, os.WriteFile(conf, usual, 0o644))
		h.restartLibvirtd()
		h.connect()
	})
	lab.Check(t, os.WriteFile(conf, []byte(strings.Replace(string(usual), line, replacement, 1)), 0o644))
	h.restartLibvirtd(environment...)
}

func (h *host) connectByTCP() {
	t := h.t
	t.Helper()
	var conn net.Conn
	var err error
	lab.Check(t, h.enter(func() { conn, err = net.Dial("tcp", h.ip()+":16509") }))
	lab.Check(t, err)
	h.libvirt = libvirt.NewWithDialer(dialers.NewAlreadyConnected(conn))
	lab.Check(t, h.libvirt.ConnectToURI(libvirt.QEMUSystem))
}

func TestALibvirtThatAsksForALogin(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	for _, h := range []*host{a, b} {
		h.askForLogin("auth_unix_rw", "scram-sha-256") // as under oVirt
		h.connectByTCP()
		h.serve(redirectOn, "max-downtime: 10m")
	}
	noClearBytes(b)
	g := a.boot(spec{})

	t.Log("the daemons carry a platform's migration without one")
	lab.Check(t, os.WriteFile(a.dir+"/login", []byte(login), 0o600))
	g.hurry()
	g.placedDirectly(g.arrives(a.start("env", "LIBVIRT_AUTH_FILE="+a.dir+"/login", "virsh", "migrate", "--live", g.name, b.libvirtURI())))
	finds(t, b.examine(0), "libvirt's login", doctor.Warn, "/etc/libvirt/auth.conf")
	b.start(lab.Binary, "migrate", g.name, a.name).Expect(1, "libvirt asks for a login")
	b.start(lab.Binary, "evacuate", a.name).Expect(1, "libvirt asks for a login")
	if b.status().Cordoned {
		t.Error("an evacuation that could not begin has cordoned the host")
	}

	t.Log("with one, they make their changes too")
	lab.Check(t, os.WriteFile(b.path("/etc/libvirt/auth.conf"), []byte(login), 0o600))
	finds(t, b.examine(0), "libvirt's login", doctor.OK, "virsh")
	lab.Contains(t, g.staysAs(report.Bypassed, g.startMigration("--p2p", "--tunnelled", "--bandwidth", "1")).Error, "it was stopped")
	g.prolong()
	if r := g.arrives(g.startMigration()); !r.DowntimeRaised {
		t.Errorf("the report: %+v", r)
	}
}

// libvirt's own client makes this connection, for the job.
func TestAPeerWhoseLibvirtAsksForALoginStillGetsGuests(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	b.askForLogin("auth_tcp", "digest-md5")
	b.connect()
	a.serve(redirectOn)
	b.serve(redirectOn)
	lab.Check(t, os.WriteFile(a.path("/etc/libvirt/auth.conf"), []byte(login), 0o600))
	t.Cleanup(func() { a.run("rm", "/etc/libvirt/auth.conf") })
	finds(t, a.examine(0, "--peer", b.name), "libvirt of hostb", doctor.Warn, "SASL")
	first, second := a.boot(spec{}), a.boot(spec{})
	first.hurry()
	first.placedDirectly(first.arrives(a.start(lab.Binary, "migrate", first.name, b.name)))
	second.hurry()
	second.placedDirectly(second.arrives(a.startEvacuation()))
}
