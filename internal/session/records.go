package session

import (
	"crypto/tls"
	"fmt"
	"net"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
)

// TLS authenticates each TCP connection, and carries the control lane. All other lanes leave it
// after the greetings, and go on in records whose keys come from the session's first connection.

// exportSecret sets what records are encrypted with. Without certificates there is none.
func (s *Session) exportSecret(first net.Conn) (err error) {
	if secure, ok := first.(*tls.Conn); ok {
		state := secure.ConnectionState()
		s.recordSecret, err = state.ExportKeyingMaterial("EXPORTER-qrdma-proxy lanes", s.id[:], 32)
	}
	return err
}

// encrypt gives a connection its keys. The source makes each attempt of a lane once, and the
// destination takes it once, so no two connections have the same.
func (s *Session) encrypt(conn fabric.Conn, lane int, attempt uint32) {
	conn.Encrypt(fabric.NewRecords(s.recordSecret, fmt.Sprint(lane, " ", attempt), !s.accepts))
}

// overTCP returns a lane's connection on a stream that has carried its greetings.
func (s *Session) overTCP(stream net.Conn, lane int, attempt uint32) *tcp.Conn {
	secure, isTLS := stream.(*tls.Conn)
	if !isTLS || lane == controlLane {
		return tcp.New(stream, &s.Counters)
	}
	conn := tcp.New(secure.NetConn().(interface{ beneathTLS() net.Conn }).beneathTLS(), &s.Counters)
	s.encrypt(conn, lane, attempt)
	return conn
}

// The source sends nothing behind its hello until it is welcomed, so TLS has read no more than that.
func (c *caller) beneathTLS() net.Conn { return c.Conn }

// exactReader can keep TLS from reading ahead, since the peer's first record may follow its welcome at once.
type exactReader struct {
	net.Conn
	bytewise bool
}

func (r *exactReader) beneathTLS() net.Conn { return r.Conn }

func (r *exactReader) Read(p []byte) (int, error) {
	if r.bytewise {
		p = p[:min(len(p), 1)]
	}
	return r.Conn.Read(p)
}
