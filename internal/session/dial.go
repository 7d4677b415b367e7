package session

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"syscall"

	"golang.org/x/sync/semaphore"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Source is the dialling end of a session.
type Source struct {
	Session
	Welcome rdmaproto.Welcome
	// Verify means that one side has asked for checksums.
	Verify bool
	// Link is what the lanes of all channels share.
	Link *lane.Link
	// Rate is that of the RDMA ports in use, and Window how many bytes keep them busy.
	Rate, Window uint64

	config  Config
	address string
	pinging *semaphore.Weighted
	// links is empty unless RDMA is in use. firstBulk is the main channel's bulk lane,
	// whose connection showed it to work.
	links     []fabric.Link
	firstBulk *lane.Lane
}

// Dial starts a session with the proxy at address. Of hello, the caller sets what
// describes the migration.
func Dial(ctx context.Context, config Config, address string, hello rdmaproto.Hello, log *slog.Logger) (*Source, error) {
	s := &Source{config: config, address: address, pinging: semaphore.NewWeighted(1)}
	s.init(log, config.TLS != nil, func(in Incoming) { s.control.owe(rdmaproto.Envelope{ID: in.ID, Unsupported: true}) })
	if err := s.start(ctx, hello); err != nil {
		s.Close()
		return nil, fmt.Errorf("peer %s: %w", address, err)
	}
	return s, nil
}

func (s *Source) start(ctx context.Context, hello rdmaproto.Hello) error {
	s.deaf = true
	if err := s.config.check(); err != nil {
		return err
	}
	transport := s.config.Transport
	if transport != TCP {
		hello.RDMA, hello.Encrypt, hello.StrictOrdering = s.config.RDMA.Locals(), s.config.RequireEncryption, s.config.StrictOrdering
	}
	hello.Offer, hello.Host, hello.Transport, hello.Pinning = s.config.offer(), s.config.Host, transport, s.config.Pinning
	hello.ResumeTimeoutMS, hello.ResumeTimeoutIsDefault = s.config.ResumeTimeout.Milliseconds(), s.config.ResumeTimeoutIsDefault
	stream, welcome, err := s.greet(ctx, hello)
	if err != nil {
		return err
	}
	err = s.agree(hello.Offer, welcome.Offer, s.config.timeout().agree(welcome.ResumeTimeoutMS, welcome.ResumeTimeoutIsDefault))
	if err == nil && (len(welcome.Session) != rdmaproto.SessionSize || len(welcome.Secret) != rdmaproto.SecretSize) {
		err = errors.New("its welcome names no session")
	}
	if copy(s.id[:], welcome.Session); err == nil && welcome.Encrypt && len(welcome.RDMA) > 0 {
		err = s.exportSecret(stream)
	}
	if err != nil {
		_ = stream.Close()
		return err
	}
	s.Welcome, s.secret, s.deaf = welcome, welcome.Secret, false
	s.Verify = s.config.Verify || slices.Contains(welcome.Requires, rdmaproto.FeatureVerify)
	compress := cmp.Or(forcedCompression(s.config.Compress), forcedCompression(welcome.Compress), lane.Auto)
	if !s.Has(rdmaproto.FeatureCompress) {
		compress = lane.Off
	}
	s.Link = lane.NewLink(s.config.shared(), compress)
	control := &dialled{id: controlLane}
	s.useTCP(control, stream)
	s.run(control, s.control.lane)

	if transport == TCP {
		return nil
	}
	return s.tryRDMA(ctx)
}

func (s *Source) mayFallBack() bool { return s.config.Transport != RDMA && s.Welcome.Transport != RDMA }

// greet opens a TCP connection and exchanges greetings on it.
func (s *Source) greet(ctx context.Context, hello rdmaproto.Hello) (net.Conn, rdmaproto.Welcome, error) {
	var welcome rdmaproto.Welcome
	ctx, cancel := context.WithTimeoutCause(ctx, handshakeTimeout,
		fmt.Errorf("no answer within %v; check that a qrdma-proxy listens there, and the firewall", handshakeTimeout))
	defer cancel()
	socket, err := s.connect(ctx)
	if err != nil {
		return nil, welcome, explainHandshake(ctx, err)
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	stream := socket
	if s.config.TLS != nil {
		config := s.config.TLS.Clone()
		config.ServerName, _, _ = net.SplitHostPort(s.address)
		stream = tls.Client(&tcp.Gatherer{Conn: socket}, config)
	}
	if err = rdmaproto.WriteGreeting(stream, hello); err == nil {
		welcome, err = rdmaproto.ReadGreeting[rdmaproto.Welcome](stream)
	}
	if !stop() || err != nil {
		err = explainHandshake(ctx, err)
	} else if welcome.Refusal != "" {
		err = &fabric.Rejected{Reason: Printable(welcome.Refusal)}
	}
	if err != nil {
		_ = socket.Close()
	}
	return stream, welcome, err
}

func (s *Source) connect(ctx context.Context) (net.Conn, error) {
	if s.config.Dial != nil {
		return s.config.Dial(ctx, s.address)
	}
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error { return tcp.Mark(socket, s.config.TypeOfService) }}
	return dialer.DialContext(ctx, "tcp", s.address)
}

func explainHandshake(ctx context.Context, err error) error {
	var notTLS tls.RecordHeaderError
	var untrusted *tls.CertificateVerificationError
	var remote *net.OpError
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.As(err, &notTLS) && string(notTLS.RecordHeader[:4]) == rdmaproto.Magic:
		return errors.New("it runs with --insecure, and this side has certificates; give both sides --tls-dir")
	case errors.As(err, &notTLS):
		return fmt.Errorf("%w: it began with %q", rdmaproto.ErrNotProxy, notTLS.RecordHeader[:])
	case errors.As(err, &untrusted):
		return fmt.Errorf("%w; its server-cert.pem must be current, signed by this side's CA, and name the host as it is dialled", err)
	case errors.As(err, &remote) && remote.Op == "remote error":
		return fmt.Errorf("it refused this side's certificate (%w); client-cert.pem must be current and signed by its CA", err)
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w; start qrdma-proxy receive or serve there", err)
	case closedByPeer(err):
		return errors.New("it hung up during the handshake; check that it is a qrdma-proxy, and its log")
	}
	return err
}

// Close ends the session. Once it returns, no batch is read any more.
func (s *Source) Close() {
	s.hangUp()
	if s.Link != nil {
		s.Link.Close()
	}
}
