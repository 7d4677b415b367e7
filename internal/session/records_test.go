package session

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// playback is a socket that gives at most so many bytes to a read.
type playback struct {
	net.Conn
	data []byte
	most int
}

func (p *playback) Read(b []byte) (int, error) {
	if len(p.data) == 0 {
		return 0, io.EOF
	}
	n := copy(b[:min(len(b), p.most)], p.data)
	p.data = p.data[n:]
	return n, nil
}

// The reader passes on all that it is given, and takes nothing of a TLS record before the last one is used up.
func FuzzExactReader(f *testing.F) {
	const headerSize = 5
	f.Add([]byte("\x17\x03\x03\x00\x02ab\x17\x03\x03\x00\x00\x17\x03\x03\x00\x01c\x00\x00"), uint16(4096), uint16(4096))
	f.Add([]byte("\x16\x03\x03\x00\x04abcd\x17\x03\x03\xff\xffe"), uint16(0), uint16(2))
	f.Fuzz(func(t *testing.T, wire []byte, asked, given uint16) {
		socket := &playback{data: wire, most: 1 + int(given)}
		r, buffer := &exactReader{Conn: socket}, make([]byte, 1+int(asked))
		for passed, end := 0, 0; ; {
			n, err := r.Read(buffer)
			if err != nil {
				// Only a header that is cut short is kept back.
				if passed < len(wire) && (passed != end || len(wire)-passed >= headerSize) {
					t.Fatalf("%d of %d bytes were passed on: %v", passed, len(wire), err)
				}
				return
			}
			if passed == end {
				end += headerSize + int(binary.BigEndian.Uint16(wire[end+3:]))
			}
			if n == 0 || !bytes.HasPrefix(wire[passed:], buffer[:n]) {
				t.Fatalf("byte %d on is read as %q", passed, buffer[:n])
			}
			passed += n
			if taken := len(wire) - len(socket.data); taken > end {
				t.Fatalf("%d bytes were taken, and the record ends at %d", taken, end)
			}
		}
	})
}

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
	_, _, err = config.greet(t.Context(), "peer:1", rdmaproto.Hello{})
	check(err)
	if rest, _ := io.ReadAll(near); string(rest) != record {
		t.Errorf("TLS has left %q", rest)
	}
}
