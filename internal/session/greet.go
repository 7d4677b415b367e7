package session

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

var (
	// ErrNoAnswers means that a peer is no daemon.
	ErrNoAnswers = errors.New("it is not a daemon that takes questions")
	// ErrSlow is matched by a handshake whose time has run out after TCP had connected.
	ErrSlow = errors.New("the peer is slow to answer")
)

// Ask puts a question to the daemon at address. [rdmaproto.Answer] has the fields of the hello that
// make one. Without an error, the welcome has an Answer, and the peer's Host and Aliases.
func Ask(ctx context.Context, config Config, address string, hello rdmaproto.Hello) (rdmaproto.Welcome, error) {
	hello.Ask, hello.Host = true, config.Host
	stream, welcome, err := config.greetThroughResets(ctx, address, hello, func(error) {})
	if err == nil {
		_ = stream.Close()
	}
	if err == nil && welcome.Answer == nil {
		err = advice.With(ErrNoAnswers, "run `qrdma-proxy serve` there")
	}
	if err != nil {
		return rdmaproto.Welcome{}, fmt.Errorf("peer %s: %w", address, err)
	}
	welcome.Host = Printable(welcome.Host)
	for i, alias := range welcome.Aliases {
		welcome.Aliases[i] = Printable(alias)
	}
	welcome.Answer.Reason = Printable(welcome.Answer.Reason)
	return welcome, nil
}

// greet opens a TCP connection and exchanges greetings on it.
func (c *Config) greet(parent context.Context, address string, hello rdmaproto.Hello) (net.Conn, rdmaproto.Welcome, error) {
	var welcome rdmaproto.Welcome
	hello.Offer = rdmaproto.NewOffer()
	timeout := fmt.Errorf("no answer within %v", handshakeTimeout)
	ctx, cancel := context.WithTimeoutCause(parent, handshakeTimeout, timeout)
	defer cancel()
	socket, err := c.connect(ctx, address)
	// The dialler keeps the deadline by a timer of its own, which can be a moment ahead of ctx.
	if deadline, _ := ctx.Deadline(); err != nil && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	if closedByPeer(err) { // a reset can come before the dialler has seen the connection made
		return nil, welcome, c.explainGreeting(nil, err)
	} else if err != nil {
		err = matching{explainDial(err, context.Cause(ctx)), errNotConnected}
		return nil, welcome, cmp.Or(context.Cause(parent), err)
	}
	silence := make(chan error, 1)
	stop := context.AfterFunc(ctx, func() {
		silence <- matching{explainSilence(socket, timeout), ErrSlow}
		_ = socket.Close()
	})
	stream, exact := socket, &exactReader{Conn: socket}
	if c.TLS != nil {
		config := c.TLS.Clone()
		config.ServerName, _, _ = net.SplitHostPort(address)
		stream = tls.Client(exact, config)
	}
	if err = rdmaproto.WriteGreeting(stream, hello); err == nil {
		exact.bytewise = hello.Join != nil
		welcome, err = rdmaproto.ReadGreeting[rdmaproto.Welcome](stream)
		exact.bytewise = false
	}
	switch {
	case !stop():
		err = cmp.Or(context.Cause(parent), <-silence)
	case err != nil:
		err = c.explainGreeting(socket, err)
	default:
		err = refusalIn(welcome)
	}
	if err != nil {
		_ = socket.Close()
	}
	return stream, welcome, err
}

func (c *Config) connect(ctx context.Context, address string) (net.Conn, error) {
	if c.Dial != nil {
		return c.Dial(ctx, address)
	}
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { tcp.Mark(int(fd), c.TypeOfService) })
	}}
	return dialer.DialContext(ctx, "tcp", address)
}
