// Package security tests what the proxy refuses, and what it keeps secret.
package security

import (
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var small = lab.Guest{Size: 16*lab.MiB + lab.OddSize, Load: testguest.Load{Hot: 64 << 10, Rate: lab.MiB}}

// authority is a CA's folder. Each host's certificates name it and 127.0.0.1.
type authority struct {
	t   *testing.T
	dir string
}

func newAuthority(t *testing.T) authority { return authority{t, lab.TempDir(t, "")} }

func (a authority) host(name string) string {
	lab.Run(a.t, lab.Binary, "certs", "--out", a.dir, name+",127.0.0.1")
	return filepath.Join(a.dir, name)
}

func (a authority) expiredHost(name string) string {
	ca, _, err := certs.OpenAuthority(a.dir, true)
	lab.Check(a.t, err)
	dir, err := ca.Issue([]string{name, "127.0.0.1"}, time.Now().Add(-time.Hour), false)
	lab.Check(a.t, err)
	return dir
}

// impostor returns a folder that trusts this CA, but whose own certificates are another's.
func (a authority) impostor(name string) string {
	dir := newAuthority(a.t).host(name)
	lab.Run(a.t, "cp", filepath.Join(a.dir, "ca-cert.pem"), dir)
	return dir
}

// revoke gives the host in dir a list with one certificate, as docs/security.md says.
func (a authority) revoke(certificate, dir string) {
	template := filepath.Join(a.dir, "crl.info")
	lab.Check(a.t, os.WriteFile(template, []byte("crl_next_update = 365\n"), 0o644))
	lab.Run(a.t, lab.NeedProgram(a.t, "certtool"), "--generate-crl", "--template", template, "--load-certificate", certificate,
		"--load-ca-certificate", a.dir+"/ca-cert.pem", "--load-ca-privkey", a.dir+"/ca-key.pem", "--outfile", dir+"/ca-crl.pem")
}

// startReceiver starts one whose QEMU is never needed.
func startReceiver(t *testing.T, flags ...string) (*lab.Process, string) {
	return lab.Proxies{Receive: flags}.StartReceiver(t, "--to", "unix:"+filepath.Join(lab.TempDir(t, ""), "none"))
}

// showing returns a TLS client that has a host's certificate, and takes any server.
func showing(t *testing.T, dir string) *tls.Config {
	pair, err := tls.LoadX509KeyPair(dir+"/client-cert.pem", dir+"/client-key.pem")
	lab.Check(t, err)
	return &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{pair}}
}

func dial(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	lab.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	lab.Check(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
	return conn
}

// greet sends a hello, by TLS unless config is nil. The connection stays open.
func greet(t *testing.T, address string, config *tls.Config, hello rdmaproto.Hello) (rdmaproto.Welcome, error) {
	t.Helper()
	return greetOn(dial(t, address), config, hello)
}

func greetOn(conn net.Conn, config *tls.Config, hello rdmaproto.Hello) (rdmaproto.Welcome, error) {
	if config != nil {
		conn = tls.Client(conn, config)
	}
	hello.Offer = rdmaproto.NewOffer()
	if err := rdmaproto.WriteGreeting(conn, hello); err != nil {
		return rdmaproto.Welcome{}, err
	}
	return rdmaproto.ReadGreeting[rdmaproto.Welcome](conn)
}

// answer is greet for a peer that must get through TLS.
func answer(t *testing.T, address string, config *tls.Config, hello rdmaproto.Hello) rdmaproto.Welcome {
	t.Helper()
	welcome, err := greet(t, address, config, hello)
	lab.Check(t, err)
	return welcome
}

// openSession opens a session without a guest, which shows that the proxy listens.
func openSession(t *testing.T, address string, config *tls.Config) rdmaproto.Welcome {
	t.Helper()
	welcome := answer(t, address, config, rdmaproto.Hello{Check: true, Transport: "tcp", ResumeTimeoutMS: lab.Patience.Milliseconds()})
	if welcome.Refusal != "" || len(welcome.Secret) == 0 {
		t.Fatalf("a good peer is not welcome: %+v", welcome)
	}
	return welcome
}
