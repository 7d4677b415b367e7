package session

import (
	"fmt"
	"math"
	"time"
)

// switchoverTimeout replaces the resume timeout while the guest is stopped.
const switchoverTimeout = 3 * time.Second

// resumeTimeout is how long a broken lane may take to come back.
type resumeTimeout struct {
	limit time.Duration
	// isDefault means that no operator chose the limit, so the session may shorten it.
	isDefault bool
}

// agree returns the timeout that holds, given that of the peer's greeting. An
// explicit one beats a default, and of two alike the lower holds.
func (own resumeTimeout) agree(peerMS int64, peerIsDefault bool) resumeTimeout {
	const longestMS = int64(math.MaxInt64 / time.Millisecond)
	peer := resumeTimeout{time.Duration(min(max(0, peerMS), longestMS)) * time.Millisecond, peerIsDefault}
	switch {
	case own.isDefault == peer.isDefault:
		return resumeTimeout{min(own.limit, peer.limit), own.isDefault}
	case own.isDefault:
		return peer
	}
	return own
}

// wait is a time that the link gets to come back.
type wait struct {
	limit time.Duration
	why   string // follows the limit in the error
}

func (w wait) expired(cause error) error {
	return fmt.Errorf("lost the peer proxy, and it did not come back within %v%s: %w", w.limit, w.why, cause)
}

// SetSwitchover says whether the guest is stopped, which shortens the time that a
// broken link gets to come back, even if that is explicit.
func (s *Session) SetSwitchover(stopped bool) { s.state.Update(func() { s.switchover = stopped }) }

// LimitWait shortens a default resume timeout, and leaves an explicit one alone.
// Each call replaces the last, and a limit of 0 lifts it. The limit counts from the
// start of an outage, even of one that is under way. In the error, why follows "since".
func (s *Session) LimitWait(limit time.Duration, why string) {
	s.state.Update(func() { s.limited = wait{limit, ", since " + why} })
}

// allowedWait returns the shortest wait that applies now.
func (s *Session) allowedWait() wait {
	s.state.Lock()
	defer s.state.Unlock()
	allowed := wait{limit: s.timeout.limit}
	if s.switchover && switchoverTimeout < allowed.limit {
		allowed = wait{switchoverTimeout, " of switchover"}
	}
	if s.timeout.isDefault && s.limited.limit > 0 && s.limited.limit < allowed.limit {
		allowed = s.limited
	}
	return allowed
}
