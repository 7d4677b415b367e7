package session

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// corked keeps what is written, if it has somewhere to.
type corked struct {
	net.Conn
	kept *bytes.Buffer
}

func (c *corked) Write(p []byte) (int, error) {
	if c.kept != nil {
		return c.kept.Write(p)
	}
	return c.Conn.Write(p)
}

func TestARecordThatArrivesWithTheWelcomeIsNotLostInTLS(t *testing.T) {
	check := func(err error) {
		if err != nil {
			t.Error(err)
		}
	}
	public, private, _ := ed25519.GenerateKey(rand.Reader)
	certificate, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), public, private)
	check(err)
	near, far := net.Pipe()
	defer near.Close()
	const record = "\x00\x00\x00\x10 the first record"
	go func() {
		defer far.Close()
		socket := &corked{Conn: far}
		stream := tls.Server(socket, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}}})
		_, err := rdmaproto.ReadGreeting[rdmaproto.Hello](stream)
		socket.kept = new(bytes.Buffer)
		check(errors.Join(err, rdmaproto.WriteGreeting(stream, rdmaproto.Welcome{Offer: rdmaproto.NewOffer()})))
		_, _ = far.Write(append(socket.kept.Bytes(), record...)) // the test notices what is missing
	}()

	config := Config{TLS: &tls.Config{InsecureSkipVerify: true}, Dial: func(context.Context, string) (net.Conn, error) { return near, nil }}
	_, _, err = config.greet(t.Context(), "peer:1", rdmaproto.Hello{Join: []byte("a token")})
	check(err)
	if rest, _ := io.ReadAll(near); string(rest) != record {
		t.Errorf("TLS has left %q", rest)
	}
}
