package fabrictest_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/memory"
)

// The verbs fabric needs a device, so it runs the suite in tests/verbs.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestMemory(t *testing.T) { fabrictest.TestProvider(t, new(memory.Network), netip.Addr{}) }

func TestTCP(t *testing.T) {
	fabrictest.TestMessages(t, overLoopback(func(near, far net.Conn) (net.Conn, net.Conn) { return near, far }))
}

func TestTCPWithTLS(t *testing.T) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{"far"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(t, err)
	certificate, err := x509.ParseCertificate(der)
	check(t, err)
	config := &tls.Config{ServerName: "far", RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
	config.RootCAs.AddCert(certificate)

	fabrictest.TestMessages(t, overLoopback(func(near, far net.Conn) (net.Conn, net.Conn) {
		client, server := tls.Client(near, config), tls.Server(far, config)
		go func() { _ = server.Handshake() }() // a failure shows at first use
		_ = client.Handshake()
		return client, server
	}))
}

func overLoopback(wrap func(near, far net.Conn) (net.Conn, net.Conn)) fabrictest.Open {
	return func(t *testing.T) func() fabrictest.Pair {
		return func() fabrictest.Pair {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			check(t, err)
			defer listener.Close()
			near, err := net.Dial("tcp", listener.Addr().String())
			check(t, err)
			far, err := listener.Accept()
			check(t, err)
			near, far = wrap(near, far)
			p := fabrictest.Pair{Near: tcp.New(near, new(fabric.Counters)), Far: tcp.New(far, new(fabric.Counters))}
			t.Cleanup(p.Near.Close)
			t.Cleanup(p.Far.Close)
			return p
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
