package handover

import "fmt"

// Source is the machine of the sending side.
type Source struct {
	common
	blind     bool // the commit point came early, since the stream cannot be parsed
	stopped   bool // QEMU has stopped the guest for switchover
	stillRuns bool // QEMU had not, when nothing more was being passed on
	completed bool // QEMU has completed; without a return path, that can precede the commit point
	// acknowledged means that QEMU has been given the destination's word. Once it has
	// read that, it will not resume the guest.
	acknowledged bool
}

// NewSource returns the machine of a migration that has yet to begin.
func NewSource(control Control) *Source { return &Source{common: common{control: control}} }

// Stopped says whether the guest is known to stand still for switchover.
func (m *Source) Stopped() bool { return m.stopped && m.postcopy != entered }

// Decided says whether QEMU is known to have ended precopy, by switchover or by postcopy.
func (m *Source) Decided() bool { return m.stopped || m.postcopy != precopy }

// ConfirmsArrival says whether the proxy stands in for a return path. It then keeps QEMU from completing until
// the guest has arrived. A destination that is not held gets the end of the stream only once QEMU has completed.
func (m *Source) ConfirmsArrival() bool {
	return m.control == Bare && !m.setup.ReturnPath && !m.blind && m.postcopy == precopy
}

// NeedsTheLink says whether the source QEMU has given up a guest that the destination cannot run whole yet.
func (m *Source) NeedsTheLink() bool { return m.postcopy == entered || m.withholds() && m.completed }

func (m *Source) withholds() bool { return m.ConfirmsArrival() && !m.setup.Held }

// Step takes an event. The source refuses none, since it makes them all itself.
func (m *Source) Step(e Event) ([]Effect, error) {
	if m.stage == ended {
		return nil, nil
	}
	var effects []Effect
	switch e.Kind {
	case StreamOpened:
		m.setup = e.Setup
		m.reach(Prepared)
	case PagesPlaced:
		m.reach(Placing)
	case PagesRelayed:
		m.reach(Relaying)
	case Sealed, SealedBlind:
		m.blind = e.Kind == SealedBlind
		m.reach(Committed)
	case GuestStopped:
		m.stopped = true
	case GuestRuns:
		m.stillRuns = !m.stopped
	case PostcopyOffered:
		m.postcopy = max(m.postcopy, offered)
	case PostcopyEntered:
		if m.postcopy != entered && m.stage == running {
			effects = m.do(AnnouncePostcopy)
		}
		m.postcopy = entered
	case LoadAcknowledged:
		m.acknowledged = true
		m.reach(Loaded)
	case Arrived:
		m.arrived = true
	case SourceCompleted:
		m.completed = true
	case StreamEnded, StreamCut:
		effects = m.streamClosed(e)
	case SourceDied:
		m.sourceDied = true
	case FinishAnswered:
		effects = m.finished()
	case Interrupted:
		// The destination has the guest and is told to run it. To stop now would only lose its answer.
		if m.phase != Released || !m.acknowledged {
			effects = m.interrupt(e.Cause)
		}
	case Fault:
		effects = m.fail(e.Cause)
	case Inspected:
		effects = m.claim()
	case PeerKeeps, PeerUnsure, PeerSilent:
		effects = m.settle(e.Kind == PeerKeeps)
	case Settled, Unsettled, CalledOff:
		m.conclude(e)
	}
	return append(effects, m.advance()...), nil
}

// advance makes the moves that wait for two events, which come in either order.
func (m *Source) advance() []Effect {
	if m.stage != running || !m.committed() {
		return nil
	}
	if m.postcopy == entered {
		m.reach(Postcopy)
	}
	if !m.completed || m.phase == Released {
		return nil
	}
	m.reach(Released)
	return m.do(AskFinish)
}

// streamClosed judges a QEMU that cannot be asked by the way in which it has hung up.
func (m *Source) streamClosed(e Event) []Effect {
	switch {
	case m.control == QMP:
	case m.acknowledged || m.setup.Unreadable || e.Kind == StreamEnded && !m.setup.ReturnPath:
		m.completed = true
	default:
		return m.fail(e.Cause)
	}
	return nil
}

func (m *Source) finished() []Effect {
	if m.stage > halting {
		return nil
	}
	return m.succeed(SayDone, Halt)
}

// hasMoved says whether the guest has moved although the last exchange has failed:
// QEMU has the destination's word, and no proxy holds the guest back there.
func (m *Source) hasMoved() bool {
	return m.acknowledged && !m.setup.Managed && (m.control != QMP || m.phase == Released)
}

// incomplete says whether the destination has been given less than the whole guest.
func (m *Source) incomplete() bool {
	return !m.committed() || m.blind && m.stillRuns || m.withholds() && !m.completed
}

// mayBePostcopy says whether QEMU may have switched to postcopy, seen or unseen.
func (m *Source) mayBePostcopy() bool {
	return m.postcopy != precopy || m.blind && m.setup.MayPostcopy && !m.incomplete()
}

// destinationWaits says whether the destination has not run the guest and never will.
func (m *Source) destinationWaits() bool {
	switch {
	case m.incomplete():
		return true
	case !m.setup.Held || m.phase == Released:
		return false
	case m.arrived && !m.setup.Managed: // QEMU may have completed, on which a platform runs the destination
		return false
	case m.mayBePostcopy():
		return m.setup.Managed && m.postcopy != entered
	}
	// Whoever holds the destination runs it once QEMU has completed, which may not show.
	return m.setup.Managed || m.control == QMP || !m.setup.Unreadable
}

// claim tells the peer what this side knows. A claim makes the operator quit the
// destination, so none is made where the guest may yet need that QEMU.
func (m *Source) claim() []Effect {
	switch {
	case m.stage != halting:
		return nil
	case m.hasMoved():
		return m.succeed()
	}
	m.verdict.SourceDied = m.sourceDied
	if m.destinationWaits() && !m.mayBePostcopy() && !m.sourceDied {
		m.verdict.Owner = AtSource
	}
	effects := m.do(TellPeer)
	if m.destinationWaits() || m.postcopy == entered {
		return append(effects, m.settle(false)...)
	}
	m.stage = consulting
	return append(effects, m.do(AwaitPeer)...)
}

// settle leaves QEMU so that it never runs beside the destination.
func (m *Source) settle(peerKeeps bool) []Effect {
	m.stage = settling
	if m.postcopy != entered && (peerKeeps || m.destinationWaits()) {
		m.verdict.Owner = AtSource
		return m.do(HangUp, Settle)
	}
	switch {
	case m.postcopy == entered && m.control == Bare: // it may have yet to act on the reply that it was given
	case m.postcopy == entered || m.blind && !m.stopped:
		return m.do(HangUp, Settle)
	case m.ConfirmsArrival(): // to take the rest would let QEMU complete, whatever has arrived
		return m.do(HangUp, Settle)
	case m.control == QMP && m.setup.ReturnPath && !m.setup.Unreadable && !m.acknowledged && !m.mayBePostcopy():
		// In postcopy this would make QEMU complete with pages that never arrive.
		return m.do(Acknowledge, Drain, HangUp, Settle)
	}
	return m.do(Drain, HangUp, Settle)
}

func (m *Source) conclude(e Event) {
	ours := m.verdict.Owner == AtSource
	watched := m.control == QMP && e.Kind == Settled // so QEMU is known to be as the verdict says
	unseen := m.setup.MayPostcopy && !watched
	if e.Kind == Unsettled && m.verdict.Cause != nil {
		m.verdict.Cause = fmt.Errorf("%w; and then: %w", m.verdict.Cause, e.Cause)
	}
	switch {
	case m.verdict.Owner == AtDestination:
		m.endMoved(e)
	case m.sourceDied:
		m.end(Unknown, Salvage)
	case m.postcopy == entered:
		m.end(Split, Recover)
	case m.mayBePostcopy() && !watched:
		m.end(Unknown, UnlessPostcopy+AskBoth)
	case !ours && watched:
		m.end(Unknown, AskDestination)
	case !ours:
		m.end(Unknown, AskBoth)
	case e.Kind == Unsettled:
		m.endAtSource(CheckSource, unseen)
	case m.control != QMP && m.phase > Opening && (m.acknowledged || !m.setup.ReturnPath || m.setup.Unreadable):
		m.endAtSource(ContIfCompleted, unseen)
	default:
		m.endAtSource("", unseen)
	}
}
