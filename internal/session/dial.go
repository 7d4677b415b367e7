package session

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Source is the dialling end of a session.
type Source struct {
	Session
	Welcome rdmaproto.Welcome
	// WholePages means that one side wants no page in parts.
	WholePages bool
	// Link is what all lanes share, and Pool has those that carry the pages.
	Link *lane.Link
	Pool *lane.Pool
	// Rate is that of the RDMA ports in use, and Window how many bytes keep them busy.
	Rate, Window uint64

	config  Config
	address string
	links   []fabric.Link // empty unless RDMA is in use
	joins   atomic.Uint32 // of all lanes, so no two connections have the same attempt
}

// Dial starts a session with the proxy at address. Of hello, the caller sets what
// describes the migration.
func Dial(ctx context.Context, config Config, address string, hello rdmaproto.Hello, log *slog.Logger) (*Source, error) {
	s := &Source{config: config, address: address}
	s.init(log, config.TLS != nil)
	if err := s.start(ctx, hello); err != nil {
		s.Close()
		return nil, fmt.Errorf("peer %s: %w", address, err)
	}
	return s, nil
}

func (s *Source) start(ctx context.Context, hello rdmaproto.Hello) error {
	if err := s.config.check(); err != nil {
		return err
	}
	transport := s.config.Transport
	if transport != TCP {
		hello.RDMA, hello.StrictOrdering = s.config.RDMA.Locals(), s.config.StrictOrdering
	}
	hello.Encrypt = s.config.RequireEncryption
	hello.Host, hello.Transport, hello.Pinning = s.config.Host, transport, s.config.Pinning
	hello.ResumeTimeoutMS, hello.ResumeTimeoutIsDefault = s.config.ResumeTimeout.Milliseconds(), s.config.ResumeTimeoutIsDefault
	stream, welcome, err := s.config.greetThroughResets(ctx, s.address, hello, func(cause error) {
		s.outages, s.reconnects = 1, 1
		s.Log.Warn("lost the peer proxy in the handshake; trying again", "cause", cause, "timeout", s.config.retryLimit(hello))
	})
	if err != nil {
		return err
	}
	s.timeout = s.config.timeout().agree(welcome.ResumeTimeoutMS, welcome.ResumeTimeoutIsDefault)
	s.EncryptsRDMA = s.secure && welcome.Encrypt && len(welcome.RDMA) > 0
	copy(s.id[:], welcome.Session)
	if len(welcome.Session) != rdmaproto.SessionSize || len(welcome.Secret) != rdmaproto.SecretSize {
		err = errors.New("its welcome names no session")
	} else {
		err = s.exportSecret(stream)
	}
	if err != nil {
		_ = stream.Close()
		return err
	}
	s.Welcome, s.secret, s.controlClosed = welcome, welcome.Secret, false
	s.WholePages = s.config.wholePages() || welcome.WholePages
	s.Link = lane.NewLink(s.config.shared(), agreeCompression(s.config.Compress, welcome.Compress))
	s.Pool = lane.NewPool(s.Link, s.Log)
	s.Pool.Verify = s.config.Verify || welcome.Verify
	control := &dialled{id: controlLane}
	s.useTCP(control, stream)
	s.run(control, s.control.lane)

	if transport == TCP {
		return nil
	}
	return s.tryRDMA(ctx)
}

func (s *Source) mayFallBack() bool { return s.config.Transport != RDMA && s.Welcome.Transport != RDMA }

// Close ends the session. Once it returns, no batch is read any more.
func (s *Source) Close() {
	s.hangUp()
	if s.Link != nil {
		s.Link.Close()
	}
}
