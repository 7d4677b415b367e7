package source

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	verdictTimeout = 3 * time.Second
	undoTimeout    = 30 * time.Second

	adviceUnknown = "the source is left paused. Ask the destination QEMU for its status: if it has loaded the guest, " +
		"run the guest there and quit the source; if not, quit the destination and then cont the source"
	adviceUnwatched = "ask both QEMUs for their status at once. If the destination has loaded the guest, " +
		"run it there and quit the source; if not, quit the destination and then cont the source"
)

// completedAnyway says whether the guest has moved although the last exchange
// failed: the source QEMU has the destination's word, and no proxy holds that.
func (m *Migration) completedAnyway() bool {
	s := m.progress.now()
	return s.told && !m.session.Welcome.Managed && (m.Driver == nil || s.finishing)
}

// conclude decides whose the guest is after a failure, and leaves QEMU so that
// it never runs beside the destination.
func (m *Migration) conclude(cause error) error {
	ours := m.knowsGuestIsOurs()
	m.session.Abort(rdmaproto.Failure{Cause: cause.Error(), SourceKeepsGuest: ours})
	if !ours && !m.progress.now().postcopy() {
		ours, _ = m.session.PeerVerdict(verdictTimeout)
	}
	s := m.progress.now()
	if !ours && !s.postcopy() && (s.ramEnded || s.qemu.Switchover) {
		m.letComplete(s)
	}
	m.failChannels()

	var undone error
	if m.Driver != nil {
		ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
		defer cancel()
		undone = m.Driver.Outgoing.Undo(ctx, ours)
	}
	switch {
	case s.postcopy() || errors.Is(undone, qmp.ErrPostcopy):
		return &report.Unknown{Cause: cause, Advice: report.AdvicePostcopy}
	case !ours && (m.Driver == nil || undone != nil) && (s.mute || s.mayPostcopy):
		return &report.Unknown{Cause: cause, Advice: report.UnlessPostcopy(adviceUnwatched)}
	case !ours && (m.Driver == nil || undone != nil):
		return &report.Unknown{Cause: cause, Advice: adviceUnwatched}
	case !ours:
		return &report.Unknown{Cause: cause, Advice: adviceUnknown}
	case undone != nil && !errors.Is(undone, qmp.ErrClosed):
		return fmt.Errorf("%w. The source QEMU could not be put back (%w); check its status, and cont it if it is paused", cause, undone)
	case m.Driver == nil && (s.told || !s.returnPath && s.stopped):
		return &report.Leftover{Cause: cause, Advice: "The destination has not run the guest: if the source QEMU says completed, cont it"}
	}
	return cause
}

// knowsGuestIsOurs says whether the destination cannot run the guest, by what
// this side knows. No more of the stream is being read.
func (m *Migration) knowsGuestIsOurs() bool {
	s := m.progress.now()
	if !s.committed {
		return true
	}
	if m.Driver != nil && !s.ramEnded {
		// A stalled QEMU does not answer during switchover.
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		p, err := m.Driver.Outgoing.Progress(ctx)
		p.Switchover = p.Switchover || err != nil
		m.progress.update(func(s *standing) { s.qemu = p })
		if s = m.progress.now(); !p.Switchover && !p.Postcopy && m.Driver.Outgoing.StoppedAt().IsZero() {
			return true
		}
	}
	// Postcopy cannot begin before the devices are sent, and the run state with them.
	mayHaveMoved := s.postcopy() || s.mayPostcopy && (s.mute || s.runState != "")
	return m.session.Welcome.Held && !s.finishing && !mayHaveMoved
}

// letComplete takes the rest of the stream. A migration that fails would make QEMU
// resume the guest, while one that completes leaves it paused.
func (m *Migration) letComplete(s standing) {
	if m.Driver != nil && s.returnPath && !s.mute && !s.told {
		_, _ = m.main.Conn.Write(watch.AppendLoaded(nil))
	}
	discard(m.channels(), verdictTimeout)
}
