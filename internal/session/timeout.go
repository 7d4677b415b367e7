package session

import (
	"errors"
	"fmt"
	"io"
	"math"
	"syscall"
	"time"
)

// switchoverTimeout replaces the resume timeout while the guest is stopped.
const switchoverTimeout = 3 * time.Second

// These shorten a default resume timeout where the peer seems to be gone.
var (
	// refusedWait is the source's. A host that refuses every dial is up, and has no
	// proxy on the port.
	refusedWait = wait{5 * time.Second, ", since nothing listens at its address any more"}
	// closedWait is the destination's, which dials nobody and so can prove nothing.
	// A live source keeps a silent control connection open, so one that is closed
	// means a dead source, or a tunnel or firewall that may be back in a moment.
	closedWait = wait{30 * time.Second, ", since its connection was closed"}
)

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

// allowedWait returns the shortest wait that applies now. A lane's own wait, unless
// it is zero, counts as that of LimitWait does.
func (s *Session) allowedWait(own wait) wait {
	s.state.Lock()
	defer s.state.Unlock()
	allowed := wait{limit: s.timeout.limit}
	if s.switchover && switchoverTimeout < allowed.limit {
		allowed = wait{switchoverTimeout, " of switchover"}
	}
	for _, shorter := range []wait{s.limited, own} {
		if s.timeout.isDefault && shorter.limit > 0 && shorter.limit < allowed.limit {
			allowed = shorter
		}
	}
	return allowed
}

// closedByPeer says whether a connection was closed or reset from the other end.
func closedByPeer(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}
