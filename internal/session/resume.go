package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// connector gives a lane its next connection and the domain of that. It is told
// whether the last one was of no use.
type connector func(ctx context.Context, fruitless bool) (fabric.Conn, int, error)

// keep runs a lane, on conn and then on whatever next brings, until the session ends.
func (s *Session) keep(id int, l *lane.Lane, conn fabric.Conn, domain int, next connector) {
	var since time.Time
	for {
		began, acked, hadWork := time.Now(), l.Acked(), !l.Idle()
		err := l.Run(s.life, conn, domain)
		if errors.Is(err, lane.ErrBroken) && !s.needless(id) {
			// Connections that break without carrying anything must not earn more
			// time, or a fault that each of them meets would go on for ever.
			fruitless := !since.IsZero() && hadWork && l.Acked() == acked && time.Since(began) < handshakeTimeout
			if !fruitless {
				since = time.Now()
			}
			if conn, domain, err = s.resume(id, began, since, err, fruitless, next); err == nil {
				continue
			}
		}
		if !errors.Is(err, lane.ErrBroken) && s.life.Err() == nil || !s.needless(id) {
			s.fail(s.explain(id, err))
		}
		if id == controlLane {
			s.state.Update(func() { s.deaf = true })
		}
		return
	}
}

// explain prefers the peer's own account. A peer that fails drops its other lanes,
// or refuses them, sooner than its notice arrives on the control lane.
func (s *Session) explain(id int, err error) error {
	dropped := errors.As(err, new(*fabric.Rejected)) || errors.Is(err, lane.ErrBroken) && s.resumeTimeout == 0
	if id != controlLane && dropped {
		if _, heard := s.PeerVerdict(farewellTimeout); heard {
			<-s.ctx.Done()
			return context.Cause(s.ctx)
		}
	}
	return err
}

// needless says whether a lane may end without being missed.
func (s *Session) needless(id int) bool {
	s.state.Lock()
	defer s.state.Unlock()
	return s.closing || isBulk(id) && s.bulkRetired
}

func (s *Session) resume(id int, connected, since time.Time, cause error, fruitless bool, next connector) (fabric.Conn, int, error) {
	if s.resumeTimeout == 0 {
		return nil, 0, fmt.Errorf("lost the peer proxy: %w", cause)
	}
	s.state.Update(func() {
		// One outage counts once, even if some lanes are back before the last notices it.
		s.broken++
		if !s.outage && (connected.After(s.outageBegan) || time.Since(s.outageBegan) > noticeTime) && s.ctx.Err() == nil {
			s.outage, s.outageBegan, s.outages = true, time.Now(), s.outages+1
			s.Log.Warn("lost the peer proxy; waiting for the link to come back", "cause", cause, "timeout", s.resumeTimeout)
		}
	})
	ctx, stop := context.WithCancelCause(s.life)
	defer stop(nil)
	s.workers.Go(func() { stop(s.awaitDeadline(ctx, id, since, cause)) })
	conn, domain, err := next(ctx, fruitless)
	s.state.Update(func() {
		if err == nil {
			s.reconnects = s.outages
		}
		if s.broken--; s.broken > 0 || !s.outage {
			return
		}
		if s.outage = false; err == nil {
			s.Log.Info("the link is back")
		}
	})
	return conn, domain, err
}

// awaitDeadline polls, because the limit can shrink while the link is down.
func (s *Session) awaitDeadline(ctx context.Context, id int, since time.Time, cause error) error {
	for notify.Sleep(ctx, 20*time.Millisecond) == nil && !s.needless(id) {
		limit, when := s.resumeTimeout, ""
		s.state.Lock()
		if s.switchover && limit > switchoverTimeout {
			limit, when = switchoverTimeout, " of switchover"
		}
		s.state.Unlock()
		if time.Since(since) >= limit {
			return fmt.Errorf("lost the peer proxy, and it did not come back within %v%s: %w", limit, when, cause)
		}
	}
	return cause
}
