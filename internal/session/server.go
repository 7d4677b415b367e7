package session

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// MaxChecks bounds the sessions without a guest, which no other limit counts.
const MaxChecks = 16

var errNoGreeting = fmt.Errorf("no greeting within %v", handshakeTimeout)

// Handler is the destination's side of one session.
type Handler interface {
	// Describe adds to the welcome what only the handler knows.
	Describe(*rdmaproto.Welcome)
	// Stream returns where a channel's lane delivers, and Pages where one of the pool does. Either may be nil.
	Stream(channel int) lane.Sink
	Pages() lane.PageSink
	// Run takes the control messages by [Destination.Receive], and must close the session. It is
	// called once for each admitted session, even one that has failed already.
	Run(ctx context.Context)
}

// Server takes sessions, and their lanes, on one port.
type Server struct {
	// Config returns the current settings.
	Config func() Config
	// Admit decides on a session whose peer is authenticated.
	Admit func(ctx context.Context, s *Destination) (Handler, error)
	// Answer, if set, answers the question of a peer that is authenticated.
	Answer func(context.Context, rdmaproto.Hello) rdmaproto.Answer
	Log    *slog.Logger

	mu       sync.Mutex // guards sessions
	sessions map[[rdmaproto.SessionSize]byte]*Destination
}

// Serve returns when the listener is closed and all sessions have ended. The end
// of ctx aborts them, and refuses new ones. Lanes can still join then, because a
// handler may have to go on, as it does in postcopy.
func (srv *Server) Serve(ctx context.Context, listener net.Listener) {
	var conns sync.WaitGroup
	defer conns.Wait()
	handshakes, endHandshakes := context.WithCancel(context.WithoutCancel(ctx))
	defer endHandshakes()
	var waiting pending
	for {
		socket, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			srv.Log.Error("cannot accept a peer", "cause", err)
			_ = notify.Sleep(handshakes, 100*time.Millisecond) // descriptors may come free
			continue
		}
		c := waiting.add(handshakes, socket)
		conns.Go(func() {
			handler, err := srv.handshake(ctx, c)
			waiting.remove(c)
			if err != nil {
				if !errors.Is(err, ErrBusy) { // the source keeps trying, and logs that it waits
					srv.Log.Warn("handshake failed", "from", socket.RemoteAddr(), "cause", Printable(err.Error()))
				}
				_ = socket.Close()
			} else if handler != nil {
				handler.Run(ctx)
			}
		})
	}
}

// handshake returns a handler if the connection has opened a new session, which
// it can only until serving ends.
func (srv *Server) handshake(serving context.Context, socket *caller) (Handler, error) {
	ctx, cancel := context.WithTimeoutCause(socket.ctx, handshakeTimeout, errNoGreeting)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	defer stop()

	config := srv.Config()
	descriptor.Use(socket.Conn, func(fd int) { tcp.Mark(fd, config.TypeOfService) })
	stream, hello, err := readHello(socket, config.TLS)
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return nil, err
	}
	if own := rdmaproto.NewOffer(); hello.Offer != own {
		// The text has both versions. An offer would make some peers replace it with a guess of their own.
		err := versionsDiffer(hello.Offer, own)
		_ = rdmaproto.WriteGreeting(stream, refuse(err))
		return nil, err
	}
	welcome := func(w rdmaproto.Welcome) error {
		w.Offer = rdmaproto.NewOffer()
		err := rdmaproto.WriteGreeting(stream, w)
		stop()
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		return nil
	}
	var handler Handler
	switch {
	case hello.Join != nil:
		err = srv.join(stream, hello.Join, welcome)
	case hello.Ask:
		err = srv.answer(ctx, config, stream, hello, welcome)
	default:
		handler, err = srv.open(ctx, serving, config, stream, hello, welcome)
	}
	if err != nil {
		_ = welcome(refuse(err))
	}
	return handler, err
}

// readHello authenticates the peer. One whose security differs from this side's
// is told so in the clear.
func readHello(c *caller, config *tls.Config) (net.Conn, rdmaproto.Hello, error) {
	const tlsHandshake = 0x16
	socket := c.Conn
	first := make([]byte, 1)
	if _, err := io.ReadFull(socket, first); err != nil {
		return nil, rdmaproto.Hello{}, fmt.Errorf("no greeting: %w", err)
	}
	c.reader = io.MultiReader(bytes.NewReader(first), socket)
	var refusal error
	switch {
	case first[0] == tlsHandshake && config != nil:
		stream := tls.Server(c, config)
		hello, err := rdmaproto.ReadGreeting[rdmaproto.Hello](stream)
		if err != nil {
			linger(socket)
		}
		return stream, hello, err
	case first[0] == tlsHandshake:
		refusal = advice.With(errors.New("the source has certificates, and the destination runs with --insecure"), "give both sides --tls-dir")
	case first[0] == rdmaproto.Magic[0] && config != nil:
		refusal = advice.With(errors.New("the destination requires a certificate"), "give the source --tls-dir in place of --insecure")
	default:
		hello, err := rdmaproto.ReadGreeting[rdmaproto.Hello](c)
		return socket, hello, err
	}
	welcome := refuse(refusal)
	welcome.Offer = rdmaproto.NewOffer()
	_ = rdmaproto.WriteGreeting(socket, welcome)
	linger(socket)
	return nil, rdmaproto.Hello{}, refusal
}

// linger lets a refusal arrive: closing with unread input would reset the connection.
func linger(socket net.Conn) {
	_ = socket.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.CopyN(io.Discard, socket, rdmaproto.MaxGreeting)
}

// authorize returns who the peer is, for the log. Unlike the hello's host, that is not its own claim.
func (c *Config) authorize(stream net.Conn) (who []any, err error) {
	who = []any{"from", stream.RemoteAddr()}
	secure, ok := stream.(*tls.Conn)
	if !ok {
		return who, nil
	}
	certificate := secure.ConnectionState().PeerCertificates[0]
	if c.Authorize != nil {
		err = c.Authorize(certificate)
	}
	return append(who, "certificate", Printable(certificate.Subject.String())), err
}

// answer is all of a connection that only asks.
func (srv *Server) answer(ctx context.Context, config Config, stream net.Conn, hello rdmaproto.Hello, welcome func(rdmaproto.Welcome) error) error {
	if _, err := config.authorize(stream); err != nil {
		return err
	}
	w := rdmaproto.Welcome{Host: config.Host, Aliases: config.Aliases}
	if srv.Answer != nil {
		w.Answer = new(srv.Answer(ctx, hello))
	}
	_ = welcome(w) // a peer that has gone needs no answer
	_ = stream.Close()
	return nil
}

// open returns a handler if the hello has opened a new session, and none if it has repeated an earlier one.
func (srv *Server) open(ctx, serving context.Context, config Config, stream net.Conn, hello rdmaproto.Hello, welcome func(rdmaproto.Welcome) error) (Handler, error) {
	who, err := config.authorize(stream)
	if err != nil {
		return nil, err
	}
	s := newDestination(config, hello, srv)
	if earlier, err := srv.remember(s); err != nil {
		return nil, err
	} else if earlier != nil {
		return nil, earlier.welcomeAgain(ctx, stream, hello.Attempt, welcome)
	}
	defer s.state.Update(func() { s.decided = true })
	if s.refusal = srv.admit(ctx, serving, s, stream); s.refusal != nil {
		s.Close()
		return nil, s.refusal
	}
	if !hello.Check {
		s.Log.Info("session opened", who...)
	}
	s.handler.Describe(&s.welcome)
	// A source that has lost the connection comes again, but one that has waited in vain does not.
	if err := welcome(s.welcome); errors.Is(err, errNoGreeting) {
		s.fail(fmt.Errorf("welcome the peer: %w", err))
	}
	s.joining.Lock()
	defer s.joining.Unlock()
	s.attachFirst(stream)
	if s.listener != nil {
		s.accepting.Go(s.acceptRDMA)
	}
	return s.handler, nil
}

// admit gives a new session its welcome and its handler.
func (srv *Server) admit(ctx, serving context.Context, s *Destination, stream net.Conn) (err error) {
	if serving.Err() != nil {
		return fmt.Errorf("it takes no more migrations: %w", context.Cause(serving))
	}
	if s.welcome, err = s.negotiate(stream); err != nil {
		return err
	}
	admission, end := notify.Join(ctx, serving)
	defer end(nil)
	s.handler, err = srv.Admit(admission, s)
	return err
}

// remember lets lanes and repeated hellos find a session until it is closed, or returns the one that
// has its nonce. No lane can join before the welcome has given out the secret.
func (srv *Server) remember(s *Destination) (earlier *Destination, err error) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	checks := 0
	for _, other := range srv.sessions {
		if len(s.Hello.Nonce) == nonceSize && bytes.Equal(other.Hello.Nonce, s.Hello.Nonce) {
			return other, nil
		} else if other.Hello.Check {
			checks++
		}
	}
	if s.Hello.Check && checks >= MaxChecks {
		return nil, advice.With(fmt.Errorf("it takes only %d checks of the link at once", MaxChecks), "try again")
	}
	if srv.sessions == nil {
		srv.sessions = map[[rdmaproto.SessionSize]byte]*Destination{}
	}
	srv.sessions[s.id] = s
	return nil, nil
}

func (srv *Server) forget(s *Destination) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	delete(srv.sessions, s.id)
}

func (srv *Server) join(stream net.Conn, greeting []byte, welcome func(rdmaproto.Welcome) error) error {
	join, err := rdmaproto.ParseJoin(greeting)
	if err != nil {
		return err
	}
	srv.mu.Lock()
	s := srv.sessions[join.Session]
	srv.mu.Unlock()
	if s == nil {
		return errNoSession
	}
	return s.join(join, nil, func(int) (fabric.Conn, error) {
		if err := welcome(rdmaproto.Welcome{}); err != nil {
			return nil, err
		}
		return s.overTCP(stream, int(join.Lane), join.Attempt), nil
	})
}
