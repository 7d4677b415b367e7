package session

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// ErrNoAnswers means that a peer is no daemon, or one of a release that takes no questions.
var ErrNoAnswers = errors.New("it is not a daemon that takes questions")

// Ask puts a question to the daemon at address. [rdmaproto.Answer] has the fields of the hello that make one.
func Ask(ctx context.Context, config Config, address string, hello rdmaproto.Hello) (rdmaproto.Answer, error) {
	const askTimeout = 3 * time.Second // a QEMU may be waiting
	// The requirement keeps an older peer from opening a session.
	hello.Offer, hello.Ask, hello.Host = rdmaproto.NewOffer(rdmaproto.FeatureRedirect), true, config.Host
	stream, welcome, err := config.greetWithin(ctx, askTimeout, address, hello)
	if err == nil {
		_ = stream.Close()
	}
	older := welcome.MaxVersion > 0 && !slices.Contains(welcome.Features, rdmaproto.FeatureRedirect)
	if older || err == nil && welcome.Answer == nil {
		err = advice.With(ErrNoAnswers, "run `qrdma-proxy serve` of this release there")
	}
	if err != nil {
		return rdmaproto.Answer{}, fmt.Errorf("peer %s: %w", address, err)
	}
	welcome.Answer.Reason = Printable(welcome.Answer.Reason)
	return *welcome.Answer, nil
}

// greet opens a TCP connection and exchanges greetings on it.
func (c *Config) greet(ctx context.Context, address string, hello rdmaproto.Hello) (net.Conn, rdmaproto.Welcome, error) {
	return c.greetWithin(ctx, handshakeTimeout, address, hello)
}

func (c *Config) greetWithin(parent context.Context, limit time.Duration, address string, hello rdmaproto.Hello) (net.Conn, rdmaproto.Welcome, error) {
	var welcome rdmaproto.Welcome
	timeout := fmt.Errorf("no answer within %v", limit)
	ctx, cancel := context.WithTimeoutCause(parent, limit, timeout)
	defer cancel()
	socket, err := c.connect(ctx, address)
	if errors.Is(err, context.DeadlineExceeded) { // the dialler can be a moment ahead of ctx
		<-ctx.Done()
	}
	if err != nil {
		return nil, welcome, cmp.Or(context.Cause(parent), explainDial(err, context.Cause(ctx)))
	}
	silence := make(chan error, 1)
	stop := context.AfterFunc(ctx, func() {
		silence <- explainSilence(socket, timeout)
		_ = socket.Close()
	})
	stream := socket
	if c.TLS != nil {
		config := c.TLS.Clone()
		config.ServerName, _, _ = net.SplitHostPort(address)
		stream = tls.Client(&tcp.Gatherer{Conn: socket}, config)
	}
	if err = rdmaproto.WriteGreeting(stream, hello); err == nil {
		welcome, err = rdmaproto.ReadGreeting[rdmaproto.Welcome](stream)
	}
	switch {
	case !stop():
		err = cmp.Or(context.Cause(parent), <-silence)
	case err != nil:
		err = c.explainGreeting(socket, err)
	case welcome.Refusal != "":
		err = refusal(Printable(welcome.Refusal))
	}
	if err != nil {
		_ = socket.Close()
	}
	return stream, welcome, err
}

// refusal keeps apart the remedy that a peer has put behind its reason.
func refusal(text string) error {
	if reason, remedy, advised := strings.Cut(text, "; "); advised {
		return advice.With(&fabric.Rejected{Reason: reason}, "%s", remedy)
	}
	return &fabric.Rejected{Reason: text}
}

func (c *Config) connect(ctx context.Context, address string) (net.Conn, error) {
	if c.Dial != nil {
		return c.Dial(ctx, address)
	}
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error { return tcp.Mark(socket, c.TypeOfService) }}
	return dialer.DialContext(ctx, "tcp", address)
}
