// Package session ties two proxies together for one migration: the handshake,
// control messages, and lanes that outlive their connections.
package session

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The transports.
const (
	Auto = "auto"
	RDMA = "rdma"
	TCP  = "tcp"
)

const (
	handshakeTimeout = 8 * time.Second
	// noticeTime is how much later than another lane one may notice an outage.
	noticeTime = 5 * time.Second
	// farewellTimeout bounds the wait for the peer to take the last message.
	farewellTimeout = 2 * time.Second
)

const controlLane = rdmaproto.ControlLane

func streamLane(channel int) int { return 1 + channel }
func isStream(lane int) bool     { return lane != controlLane && lane <= rdmaproto.MaxChannels }
func isPool(lane int) bool {
	return lane >= rdmaproto.FirstPoolLane && lane < rdmaproto.FirstPoolLane+rdmaproto.MaxPoolLanes
}

// Session is what both ends have in common.
type Session struct {
	Log      *slog.Logger
	Counters fabric.Counters
	// EncryptsRDMA is settled by the handshake. No page can be written in place then.
	EncryptsRDMA bool

	ctx  context.Context // ends when the session fails
	fail context.CancelCauseFunc
	// The lanes live on after a failure, so that the peer can be told of it.
	life    context.Context
	endLife context.CancelFunc
	workers sync.WaitGroup

	id           [rdmaproto.SessionSize]byte
	secret       []byte
	recordSecret []byte // at the destination, guarded by joining
	accepts      bool   // this is the destination
	secure       bool
	timeout      resumeTimeout
	control      *control

	state         notify.Cond // guards the fields below, and those of the two ends
	transport     string
	reason        string
	switchover    bool
	limited       wait // by LimitWait
	placingEnded  bool
	poolRetired   bool // a fence breaks its connections, and they are not made anew
	closing       bool
	controlClosed bool // the control lane has ended, or has not begun
	broken        int  // lanes that wait for a connection
	outage        bool
	outageBegan   time.Time
	outages       int
	reconnects    int // the outages that a lane has come back from
	peerFailure   *rdmaproto.Failure
}

func (s *Session) init(log *slog.Logger, secure bool) {
	s.Log, s.secure, s.transport, s.controlClosed = log, secure, TCP, true
	s.ctx, s.fail = context.WithCancelCause(context.Background())
	s.life, s.endLife = context.WithCancel(context.Background())
	s.control = newControl(s)
}

// Context ends, with the cause, when the peer fails or the link stays broken.
func (s *Session) Context() context.Context { return s.ctx }

// Status is what a report says about a session.
type Status struct {
	Transport, Reason string
	Encrypted         bool
	Reconnects        int
	// Outage is for how long the link has been down, or 0.
	Outage time.Duration
}

// Status returns the session's current status.
func (s *Session) Status() Status {
	s.state.Lock()
	defer s.state.Unlock()
	status := Status{Transport: s.transport, Reason: s.reason, Reconnects: s.reconnects}
	status.Encrypted = s.EncryptsRDMA || s.secure && s.transport == TCP && s.reason != fellBack
	if s.outage {
		status.Outage = max(time.Since(s.outageBegan), time.Millisecond)
	}
	return status
}

const fellBack = "RDMA failed during the migration"

func (s *Session) setTransport(transport, reason string) {
	s.state.Update(func() { s.transport, s.reason = transport, reason })
}

// Broken says whether a lane is waiting for the link to come back.
func (s *Session) Broken() bool {
	s.state.Lock()
	defer s.state.Unlock()
	return s.broken > 0
}

// ExpectEnd says that lanes may end from now on without being missed.
func (s *Session) ExpectEnd() { s.state.Update(func() { s.closing = true }) }

// PeerFailed is the cause of a session that the peer has ended.
type PeerFailed struct{ Cause string }

func (p *PeerFailed) Error() string { return "the peer proxy reports: " + p.Cause }

// Abort tells the peer of a failure.
func (s *Session) Abort(failure rdmaproto.Failure) {
	ctx, cancel := context.WithTimeout(s.life, farewellTimeout)
	defer cancel()
	_ = s.Notify(ctx, failure) // if it cannot be told, it finds out by the link
}

// PeerFailure waits up to limit for the peer's own failure notice, and returns nil
// if none was heard. Its cause is printable.
func (s *Session) PeerFailure(limit time.Duration) *rdmaproto.Failure {
	ctx, cancel := context.WithTimeout(s.life, limit)
	defer cancel()
	s.state.Lock()
	defer s.state.Unlock()
	_ = s.state.Await(ctx, func() bool { return s.peerFailure != nil || s.controlClosed })
	return s.peerFailure
}

// hangUp gives the peer a moment to take the last messages, and stops the lanes.
// Their sinks must no longer block.
func (s *Session) hangUp() {
	ctx, cancel := context.WithTimeout(s.life, farewellTimeout)
	defer cancel()
	s.ExpectEnd()
	s.workers.Go(func() {
		_ = s.state.Wait(ctx, func() bool { return s.controlClosed })
		cancel()
	})
	_ = s.control.lane.Drain(ctx)
	s.fail(errors.New("the session has ended"))
	s.endLife()
	s.workers.Wait()
}
