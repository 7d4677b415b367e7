package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// connection is what a lane runs on.
type connection struct {
	conn   fabric.Conn
	domain int
	// outages is how many came before it. If more have been counted when it breaks,
	// its break is part of those: a lane can notice one long after the others.
	outages int
	// first means that it has carried the session's welcome.
	first bool
	// heard means that the peer has sent anything on it.
	heard bool
}

func (s *Session) newConnection(conn fabric.Conn, domain int) connection {
	s.state.Lock()
	defer s.state.Unlock()
	return connection{conn: conn, domain: domain, outages: s.outages}
}

// connector gives a lane its next connection. It is told whether the last one was of no use.
type connector func(ctx context.Context, fruitless bool) (connection, error)

// keep runs a lane, on c and then on whatever next brings, until the session ends.
func (s *Session) keep(l *lane.Lane, c connection, next connector) {
	defer func() {
		if err := l.Finish(); err != nil {
			s.fail(err)
		}
	}()
	id, since := l.Number, time.Time{}
	for {
		began, acked, hadWork := time.Now(), l.Acked(), l.Queued() > 0
		err := l.Run(s.life, c.conn, c.domain)
		c.heard = l.Heard()
		broken := errors.Is(err, lane.ErrBroken)
		// TCP's checksum lets some accidents by, which a replay mends. RDMA's does not.
		if c.domain > 0 && errors.Is(err, fabric.ErrForged) {
			broken, err = false, fabric.ErrForged
		}
		if broken && !s.needless(id) {
			// Connections that break without carrying anything must not earn more
			// time, or a fault that each of them meets would go on for ever.
			fruitless := !since.IsZero() && hadWork && l.Acked() == acked && time.Since(began) < handshakeTimeout
			if !fruitless {
				since = time.Now()
			}
			if c, err = s.resume(id, c, since, err, fruitless, next); err == nil {
				continue
			}
		}
		// A lane may become needless while it dials, and the peer then refuses it.
		if !broken && s.life.Err() == nil || !s.needless(id) {
			s.fail(s.explain(id, err))
		}
		if id == controlLane {
			s.state.Update(func() { s.controlClosed = true })
		}
		return
	}
}

// explain prefers the peer's own account. A peer that fails drops its other lanes,
// or refuses them, sooner than its notice arrives on the control lane.
func (s *Session) explain(id int, err error) error {
	dropped := errors.As(err, new(*fabric.Rejected)) || errors.Is(err, lane.ErrBroken) && s.timeout.limit == 0
	if id != controlLane && dropped && s.PeerFailure(farewellTimeout) != nil {
		<-s.ctx.Done()
		return context.Cause(s.ctx)
	}
	return err
}

// needless says whether a lane may end without being missed.
func (s *Session) needless(id int) bool {
	s.state.Lock()
	defer s.state.Unlock()
	return s.closing || isPool(id) && s.poolRetired
}

func (s *Session) resume(id int, last connection, since time.Time, cause error, fruitless bool, next connector) (connection, error) {
	if s.timeout.limit == 0 {
		return connection{}, fmt.Errorf("lost the peer proxy: %w", cause)
	}
	// The source may have given up on a slow dial that this side did accept.
	abandoned := last.outages > 0 && !last.heard && (errors.Is(cause, io.EOF) || errors.Is(cause, net.ErrClosed))
	s.state.Update(func() {
		// One outage counts once, even if some lanes are back before the last notices it.
		s.broken++
		if !s.outage && (last.outages == s.outages && !abandoned || time.Since(s.outageBegan) > noticeTime) && s.ctx.Err() == nil {
			s.outage, s.outageBegan, s.outages = true, time.Now(), s.outages+1
			s.Log.Warn("lost the peer proxy; waiting for the link to come back", "cause", cause, "timeout", s.timeout.limit)
		}
	})
	ctx, stop := context.WithCancelCause(s.life)
	defer stop(nil)
	// A join that never carried a frame may be a dial that a live source gave up. A source
	// that has lost the welcome tries for no longer than closedWait.
	var own wait
	if s.accepts && id == controlLane && (last.first || last.heard) && closedByPeer(cause) {
		own = closedWait
	}
	s.workers.Go(func() { stop(s.awaitDeadline(ctx, id, since, own, cause)) })
	c, err := next(ctx, fruitless)
	s.state.Update(func() {
		if err == nil {
			// The peer may have made it before this side noticed the outage.
			c.outages, s.reconnects = min(max(c.outages, last.outages+1), s.outages), s.outages
		}
		if s.broken--; s.broken > 0 || !s.outage {
			return
		}
		if s.outage = false; err == nil {
			s.Log.Info("the link is back")
		}
	})
	return c, err
}

// awaitDeadline polls, because the limit can shrink while the link is down.
func (s *Session) awaitDeadline(ctx context.Context, id int, since time.Time, own wait, cause error) error {
	for notify.Sleep(ctx, 20*time.Millisecond) == nil && !s.needless(id) {
		if allowed := s.allowedWait(own); time.Since(since) >= allowed.limit {
			return allowed.expired(cause)
		}
	}
	return cause
}
