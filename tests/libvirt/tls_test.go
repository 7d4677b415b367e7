package libvirt_test

import (
	"fmt"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// tlsHosts reach each other's libvirt by its TLS. Each server certificate gets the extension that name gives it.
func tlsHosts(t *testing.T, name func(*host) string) (a, b *host) {
	a, b = idleHosts(t)
	pki := a.dir + "/libvirt-pki"
	issue := func(file, commonName, extensions string) {
		lab.Run(t, "sh", "-ec", fmt.Sprintf(`mkdir -p %s; cd %[1]s
			openssl req -config /dev/null -x509 -newkey rsa:2048 -nodes -keyout %[2]skey.pem -out %[2]scert.pem -subj /CN=%s %s`, pki, file, commonName, extensions))
	}
	const signed = "-CA cacert.pem -CAkey cakey.pem -addext basicConstraints=CA:false "
	issue("ca", "lab", "-addext basicConstraints=critical,CA:true -addext keyUsage=keyCertSign")
	issue("client", "client", signed)
	uri := func(h *host) string { return fmt.Sprintf("qemu+tls://%s/system?pkipath=%s", h.name, pki) }
	for _, h := range []*host{a, b} {
		issue(h.name, h.name, signed+name(h))
		h.configureLibvirtd("listen_tls = 0", fmt.Sprintf("listen_tls = 1\nca_file = \"%s/cacert.pem\"\ncert_file = \"%[1]s/%[2]scert.pem\"\nkey_file = \"%[1]s/%[2]skey.pem\"", pki, h.name))
		h.connect()
		h.serve(redirectOn, fmt.Sprintf("peers: [{name: hosta, libvirt-uri: %q}, {name: hostb, libvirt-uri: %q}]", uri(a), uri(b)))
	}
	return a, b
}

func TestAMaintenanceOverLibvirtsTLS(t *testing.T) {
	lab.Long(t)
	a, b := tlsHosts(t, func(h *host) string { return "-addext subjectAltName=DNS:" + h.name })
	finds(t, a.examine(0, "--peer", b.name), "libvirt of hostb", doctor.OK, "qemu+tls")
	g := a.boot(spec{}).define(true)
	first := g.standing()
	summaryOf(t, a.batch("evacuate", b.name), 0)
	g.stands(b, first)
	summaryOf(t, a.batch("restore"), 0)
	g.stands(a, first)
}

// libvirt takes such a certificate, and Go does not.
func TestAPeerWhoseLibvirtHasOnlyACommonNameStillGetsGuests(t *testing.T) {
	lab.Long(t)
	a, b := tlsHosts(t, func(*host) string { return "" })
	finds(t, a.examine(0, "--peer", b.name), "libvirt of hostb", doctor.Warn, "common name")
	g := a.boot(spec{})
	g.hurry()
	g.placedDirectly(g.arrives(a.startEvacuation()))
}
