package dest

import (
	"errors"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	verdictTimeout = 3 * time.Second

	adviceUnknown = "ask both QEMUs for their status. If this one runs the guest, quit the source; " +
		"if not, quit this one and then cont the source"
)

// conclude decides whose the guest is after a failure. From here on, the proxy
// neither feeds QEMU nor lets it run the guest.
func (m *Migration) conclude(cause error) error {
	m.fail(cause)
	m.session.Revoke()
	m.closeConns()
	s := m.now()
	theirs := m.knowsGuestIsTheirs(s, cause)
	m.session.Abort(rdmaproto.Failure{Cause: cause.Error(), SourceKeepsGuest: theirs})
	// A source QEMU that has completed stays paused unless its proxy hears of this.
	if (!theirs || s.answered || s.loaded) && !s.released && !s.postcopy {
		keeps, heard := m.session.PeerVerdict(verdictTimeout)
		theirs = keeps || theirs && heard
	}
	switch {
	case s.postcopy:
		return &report.Unknown{Cause: cause, Advice: report.AdvicePostcopy}
	case !theirs && (s.mayPostcopy || s.mute): // the source's notice of postcopy may not have come
		return &report.Unknown{Cause: cause, Advice: report.UnlessPostcopy(adviceUnknown)}
	case !theirs:
		return &report.Unknown{Cause: cause, Advice: adviceUnknown}
	case s.committed && !errors.As(cause, new(loadFailed)):
		return &report.Leftover{Cause: cause, Advice: "The destination QEMU has not run the guest: quit it, and cont the source if that is paused"}
	}
	return cause
}

func (m *Migration) knowsGuestIsTheirs(s standing, cause error) bool {
	switch {
	case s.postcopy || s.released:
		return false
	case !s.committed || m.Target.Incoming != nil:
		return true
	case s.mayPostcopy || s.mute:
		return false // whoever controls QEMU may have run the guest, unseen
	}
	// A QEMU that is held stays so until the source has heard that it has loaded.
	return errors.As(cause, new(loadFailed)) || m.held && !s.loaded
}
