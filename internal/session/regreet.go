package session

// This file makes a session's first handshake outlast a reset. The source repeats its hello, and
// the destination knows it by its nonce. So a session is admitted once, however many welcomes are lost.

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	nonceSize = 16
	// probeRetryLimit is for a check or a question. No migration is lost with those, and their
	// caller wants to hear soon of a port that always hangs up.
	probeRetryLimit = 2 * time.Second
)

// These mark the errors of a handshake that another try may cure.
var (
	errHungUp       = errors.New("it hung up during the handshake")
	errNotConnected = errors.New("no connection was made")
)

// retryLimit returns for how long a hello is repeated. Nothing has shown yet that the peer
// is a proxy, so a default timeout is cut as for any connection that was closed.
func (c *Config) retryLimit(hello rdmaproto.Hello) time.Duration {
	limit := c.ResumeTimeout
	if c.ResumeTimeoutIsDefault {
		limit = min(limit, closedWait.limit)
	}
	if hello.Check || hello.Ask {
		limit = min(limit, probeRetryLimit)
	}
	return limit
}

// greetThroughResets is greet for a first hello. Once the peer has hung up, it tries again until
// the peer says something or the time is over, and calls retrying ahead of that. Any other failure
// of the first try is final, so a peer that is absent or refuses is reported at once.
func (c *Config) greetThroughResets(ctx context.Context, address string, hello rdmaproto.Hello, retrying func(cause error)) (net.Conn, rdmaproto.Welcome, error) {
	hello.Nonce, hello.Attempt = make([]byte, nonceSize), 1
	rand.Read(hello.Nonce)
	stream, welcome, err := c.greet(ctx, address, hello)
	limit := c.retryLimit(hello)
	if !errors.Is(err, errHungUp) || limit == 0 {
		return stream, welcome, err
	}
	retrying(err)
	began := time.Now()
	refusedSince := began // every dial from then on was refused
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff) {
		if ended := notify.Sleep(ctx, backoff); ended != nil {
			return nil, welcome, ended
		}
		hello.Attempt++
		stream, welcome, err = c.greet(ctx, address, hello)
		if !errors.Is(err, errHungUp) && !errors.Is(err, errNotConnected) && !errors.Is(err, ErrSlow) {
			return stream, welcome, err
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			refusedSince = time.Now()
		}
		gone := c.ResumeTimeoutIsDefault && time.Since(refusedSince) >= refusedWait.limit
		if gone || time.Since(began) >= limit {
			return nil, welcome, fmt.Errorf("after %d tries in %v: %w", hello.Attempt, time.Since(began).Round(time.Second), err)
		}
	}
}

// welcomeAgain makes stream the session's first connection, in place of one whose welcome was lost.
// A hello that comes while the first is being admitted shares its result. One that was overtaken
// by a later one must not displace that, since the source may be using it.
func (s *Destination) welcomeAgain(ctx context.Context, stream net.Conn, attempt uint32, welcome func(rdmaproto.Welcome) error) error {
	if err := s.state.Wait(ctx, func() bool { return s.decided }); err != nil || s.refusal != nil {
		return cmp.Or(err, s.refusal)
	}
	s.joining.Lock()
	defer s.joining.Unlock()
	if s.needless(controlLane) {
		return errNoSession
	}
	if attempt <= s.helloAttempt {
		return errors.New("a later hello has taken the place of this one")
	}
	s.helloAttempt = attempt
	// The source can have only the secret of the connection that has welcomed it.
	if err := s.exportSecret(stream); err != nil {
		return err
	}
	s.accepted(controlLane).fence()
	if err := welcome(s.welcome); err != nil {
		return err
	}
	s.attachFirst(stream)
	return nil
}
