package session

import (
	"context"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// AwaitFailure returns why the session has failed, or nil if ctx ends first.
func (s *Session) AwaitFailure(ctx context.Context) error {
	select {
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	case <-ctx.Done():
		return nil
	}
}

// TellFailure sends the peer this side's verdict.
func (s *Session) TellFailure(v handover.Verdict) {
	s.Abort(rdmaproto.Failure{Cause: v.Cause.Error(), SourceKeepsGuest: v.Owner == handover.AtSource, SourceDied: v.SourceDied})
}

// PeerVerdict waits up to limit for the peer's verdict, and returns it as an event.
func (s *Session) PeerVerdict(limit time.Duration) handover.Kind {
	switch failure := s.PeerFailure(limit); {
	case failure == nil:
		return handover.PeerSilent
	case failure.SourceKeepsGuest:
		return handover.PeerKeeps
	}
	return handover.PeerUnsure
}
