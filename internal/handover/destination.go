package handover

import (
	"errors"
	"slices"
)

var (
	// ErrOutOfTurn is the refusal of a request that the phase does not allow.
	ErrOutOfTurn = errors.New("out of turn")

	errEarly = errors.New("the destination QEMU has the guest, although the peer has not given up access to its memory")
)

// setUpOrder has the requests that come once each.
var setUpOrder = []Kind{PrepareAsked, StreamOpened, TableAsked}

// Destination is the machine of the receiving side.
type Destination struct {
	common
	setUp       int  // how many of setUpOrder have come
	staysPaused bool // the proxy is not to run the guest, whatever the source says
	paused      bool // the source says that it is not to run

	// What QEMU has said. With QMP, the return path's word is not the last.
	inPostcopy, acknowledged, loaded, loadFailed, died bool

	finish  finishStage
	resumed bool // QEMU may have been told to run the guest
	runs    bool // and has taken that
}

// finishStage is how far the source's request to finish has come.
type finishStage uint8

const (
	unasked finishStage = iota
	asked
	checking
	checked
	finished
)

// NewDestination returns the machine of a migration that has yet to begin. If held,
// QEMU does not run the guest by itself, and if staysPaused, nor does the proxy.
func NewDestination(control Control, held, staysPaused bool) *Destination {
	return &Destination{common: common{control: control, setup: Setup{Held: held}}, staysPaused: staysPaused}
}

// Committed says whether QEMU may be given what completes the guest.
func (m *Destination) Committed() bool { return m.committed() }

// Loaded says whether QEMU has all of the stream that it needs.
func (m *Destination) Loaded() bool { return m.loaded }

// Arrived says whether the source has been told that QEMU has loaded what it has sent.
func (m *Destination) Arrived() bool { return m.arrived }

// MayPostcopy says whether a switch to postcopy cannot be ruled out.
func (m *Destination) MayPostcopy() bool { return m.setup.MayPostcopy }

// Finished says whether the guest has moved, so that the source may be told so.
func (m *Destination) Finished() bool { return m.finish == finished }

// Step takes an event, or refuses it with [ErrOutOfTurn].
func (m *Destination) Step(e Event) ([]Effect, error) {
	if m.stage == ended {
		return nil, nil
	}
	if !m.allows(e.Kind) {
		return nil, ErrOutOfTurn
	}
	var effects []Effect
	switch e.Kind {
	case PrepareAsked, TableAsked:
		m.setUp++
	case StreamOpened:
		m.setUp++
		m.setup.Unreadable, m.setup.MayPostcopy = e.Setup.Unreadable, e.Setup.MayPostcopy
		m.reach(Prepared)
	case PagesPlaced:
		m.reach(Placing)
	case PagesRelayed:
		m.reach(Relaying)
	case Sealed:
		m.reach(Committed)
	case PostcopyOffered:
		m.postcopy = max(m.postcopy, offered)
	case PostcopyEntered:
		m.postcopy, m.paused = entered, e.Paused
	case PostcopyLoading, LoadAcknowledged, LoadCompleted:
		if !m.committed() {
			return nil, errEarly
		}
		m.noteLoad(e.Kind)
	case LoadFailed:
		m.loadFailed = true
		effects = m.fail(e.Cause)
	case DestinationDied:
		m.died = true
	case SourceDied:
		m.sourceDied = true
	case Arrived:
		m.arrived = true
	case FinishAsked:
		m.finish, m.paused = max(m.finish, asked), e.Paused
	case Checked:
		if m.stage == running {
			m.finish = checked
			m.reach(Released)
			effects = m.resume()
		}
		effects = append(effects, m.finishIfDue()...)
	case Resumed:
		m.runs = true
		effects = m.finishIfDue()
	case DoneHeard:
		effects = m.fail(nil)
	case Interrupted:
		effects = m.stopIfHarmless(e.Cause)
	case Fault:
		effects = m.fail(e.Cause)
	case Inspected:
		effects = m.claim()
	case PeerKeeps, PeerUnsure, PeerSilent:
		effects = m.settle(e.Kind)
	case Settled, Unsettled, CalledOff:
		m.conclude(e)
	}
	return append(effects, m.advance()...), nil
}

// allows is the one place in which the peer's requests are held to their order.
func (m *Destination) allows(kind Kind) bool {
	switch kind {
	case PrepareAsked, StreamOpened, TableAsked:
		return m.setUp == slices.Index(setUpOrder, kind) && m.phase <= Prepared
	case Arrived, FinishAsked:
		return m.committed()
	case DoneHeard:
		return m.finish == finished
	}
	return true
}

func (m *Destination) noteLoad(kind Kind) {
	if kind == PostcopyLoading {
		m.inPostcopy = true
		m.postcopy = max(m.postcopy, offered)
		return
	}
	m.acknowledged = true
	if kind == LoadCompleted || m.control != QMP {
		m.loaded = true
		m.reach(Loaded)
	}
}

// advance makes the moves that wait for several events, which come in any order.
func (m *Destination) advance() (effects []Effect) {
	if m.stage != running || !m.committed() {
		return nil
	}
	// Until the source QEMU has entered postcopy, a failure makes it resume the guest.
	if m.postcopy == entered {
		m.reach(Postcopy)
		if m.inPostcopy {
			effects = m.resume()
		}
	}
	if m.finish == asked && m.loaded {
		m.finish = checking
		effects = append(effects, m.do(Check)...)
	}
	return effects
}

// resume runs the guest, once, if that is the proxy's to do.
func (m *Destination) resume() []Effect {
	if m.control != QMP || m.staysPaused || m.paused || m.resumed {
		return nil
	}
	m.resumed = true
	return m.do(Resume)
}

// finishIfDue lets the source be told that the guest has moved, once nothing is left to do.
func (m *Destination) finishIfDue() []Effect {
	if m.finish != checked || m.resumed && !m.runs {
		return nil
	}
	m.finish = finished
	if m.stage != running {
		return nil
	}
	return m.do(AwaitDone)
}

func (m *Destination) stopIfHarmless(cause error) []Effect {
	switch m.finish {
	case finished:
		return m.fail(cause)
	case checked: // the source is about to hear that the guest has moved
		return nil
	}
	return m.interrupt(cause)
}

func (m *Destination) mayBePostcopy() bool {
	return m.postcopy != precopy || m.committed() && m.setup.MayPostcopy
}

func (m *Destination) mayBeWhole() bool { return m.committed() && !m.loadFailed }

// waits says whether QEMU has not run the guest and never will.
func (m *Destination) waits() bool {
	switch {
	case m.resumed || m.postcopy == entered:
		return false
	case !m.committed() || m.control == QMP:
		return true
	case m.mayBePostcopy() || m.setup.Unreadable:
		return false // whoever controls QEMU may have run the guest, unseen
	}
	// A QEMU that is held stays so until the source has heard that it has loaded.
	return m.loadFailed || m.setup.Held && !m.loaded && !m.arrived
}

// claim tells the peer what this side knows.
func (m *Destination) claim() []Effect {
	if m.finish == finished {
		return m.succeed()
	}
	if m.waits() {
		m.verdict.Owner = AtSource
	}
	effects := m.do(TellPeer)
	// A source QEMU that has completed stays paused unless its proxy hears of this.
	certain := m.waits() && !m.acknowledged && !m.mayBePostcopy()
	if certain || m.resumed || m.postcopy == entered {
		return append(effects, m.settle(PeerUnsure)...)
	}
	m.stage = consulting
	return append(effects, m.do(AwaitPeer)...)
}

func (m *Destination) settle(peer Kind) []Effect {
	m.stage = settling
	m.verdict.Owner = Unknown
	if peer == PeerKeeps || peer == PeerUnsure && m.waits() && !m.mayBePostcopy() {
		m.verdict.Owner = AtSource
		m.verdict.Partial = m.phase > Opening && !m.mayBeWhole()
	}
	// A QEMU whose stream is cut before postcopy's devices exits, and one that has them waits for
	// a recovery. What was passed on does not tell which, since QEMU may not have loaded it.
	mayExit := !m.inPostcopy || m.loadFailed
	if mayExit && m.verdict.Owner == Unknown && m.mayBePostcopy() && m.control != Libvirt {
		return m.do(AwaitExit, HangUp, Settle)
	}
	return m.do(HangUp, Settle)
}

func (m *Destination) conclude(e Event) {
	switch {
	case m.verdict.Owner == AtDestination:
		m.endMoved(e)
	case m.sourceDied:
		m.end(Unknown, Salvage)
	case m.died && m.postcopy == entered:
		m.end(Unknown, Restart)
	case m.died:
		m.end(Unknown, RestartOrCont)
	case m.postcopy == entered:
		m.end(Split, Recover)
	case m.verdict.Owner == AtSource && !m.mayBeWhole():
		m.endAtSource("", m.setup.MayPostcopy)
	case m.verdict.Owner == AtSource:
		m.endAtSource(QuitDestination, m.setup.MayPostcopy)
	case m.mayBePostcopy():
		m.end(Unknown, UnlessPostcopy+AskBothFromDestination)
	default:
		m.end(Unknown, AskBothFromDestination)
	}
}
