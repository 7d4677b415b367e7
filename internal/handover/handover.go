// Package handover decides who has the guest. Each side of a migration has one
// machine, [Source] or [Destination], which takes events and answers with effects.
// The machines have no I/O, locks or clock, so a test can search all their states.
//
// An event is a parsed command, QEMU's own status, or a message of the peer. No
// machine gains a certainty from bytes that the guest can write.
package handover

// Phase is how far a migration has come. It only moves forward:
//
//	Opening ─▶ Prepared ─▶ Placing ─▶ Committed ─▶ Loaded ─▶ Released ─▶ Done
//	              │           │         ▲    │       ▲
//	              │           ▼         │    ▼       │       Any phase
//	              └──────▶ Relaying ────┘  Postcopy ─┘       may end in Failed.
//
// A side skips a phase of which it sees no sign.
type Phase uint8

// The phases.
const (
	Opening   Phase = iota
	Prepared        // both QEMUs are set up, and the stream has begun
	Placing         // the proxies write pages into the guest's memory
	Relaying        // the destination QEMU loads all pages itself
	Committed       // the destination QEMU may have been given the whole guest
	Postcopy        // the source QEMU will not resume the guest, and still has pages of it
	Loaded          // the destination QEMU has loaded the guest
	Released        // the destination may have been told to run the guest
	Done
	Failed
)

// String returns the name that logs and reports have. Those are a promise to users.
func (p Phase) String() string {
	return [...]string{"opening", "prepared", "placing", "relaying", "committed", "postcopy", "loaded", "released", "done", "failed"}[p]
}

// Control says who controls a side's QEMU.
type Control uint8

// The kinds of control.
const (
	Bare    Control = iota // somebody else does, and the proxy has only the stream
	QMP                    // the proxy does
	Libvirt                // libvirt does, and the proxy may ask it
)

// Setup is what is fixed once the stream's prologue has been read.
type Setup struct {
	// Held means that the destination QEMU does not run the guest by itself.
	Held bool
	// Managed means that the destination proxy runs it, and not before it has the source's word, in postcopy too.
	Managed bool
	// ReturnPath means that the source QEMU completes only once the destination QEMU
	// has acknowledged the load.
	ReturnPath bool
	// Unreadable means that the proxies can read neither the stream nor the return path,
	// as under QEMU's own TLS.
	Unreadable bool
	// MayPostcopy means that a switch to postcopy cannot be ruled out.
	MayPostcopy bool
}

// Event is something that has happened.
type Event struct {
	Kind Kind
	// Cause goes with the kinds that are failures.
	Cause error
	// Setup goes with StreamOpened.
	Setup Setup
	// Paused goes with FinishAsked and PostcopyEntered: the guest is not to run.
	Paused bool
}

// Kind says what an [Event] is.
type Kind uint8

// What the stream shows. An event comes before its bytes are passed on.
const (
	StreamOpened     Kind = iota // the prologue has been read
	PagesPlaced                  // some block is placed directly
	PagesRelayed                 // no block is, from here on
	Sealed                       // the commit point: the end of RAM, or postcopy's package
	SealedBlind                  // the commit point of a stream that cannot be parsed up to there
	GuestStopped                 // the source QEMU has stopped the guest for switchover
	PostcopyOffered              // the devices go out for postcopy; the source QEMU may still resume
	LoadAcknowledged             // the return path says that the destination QEMU has loaded the guest
	StreamEnded                  // the source QEMU has closed a stream that looks complete
	StreamCut                    // it has closed one that does not

	// What a QEMU says, or whoever controls it.

	GuestRuns       // the source QEMU has not stopped the guest
	PostcopyEntered // the source QEMU will not resume the guest
	SourceCompleted
	SourceDied
	PostcopyLoading // the destination QEMU is in postcopy
	LoadCompleted
	LoadFailed // the destination QEMU has given up, or has exited
	DestinationDied

	// What the peer proxy says.

	PrepareAsked
	TableAsked
	// Arrived means that the destination QEMU has loaded the stream up to what looks like its end, and the source
	// QEMU may now be let complete. A guest can forge that look, so this only ever makes a machine less sure.
	Arrived
	FinishAsked
	FinishAnswered
	DoneHeard
	PeerKeeps  // it has failed, and knows that the destination will never run the guest
	PeerUnsure // it has failed, and does not know that
	PeerSilent

	// How an effect has ended.

	Checked
	Resumed
	Inspected
	Settled
	Unsettled // QEMU could not be left as the verdict says
	CalledOff // libvirt has undone a migration that both QEMUs had completed

	// What may happen at any time.

	Interrupted // the operator asks to stop
	Fault
)

// Effect is something for the caller to do. Effects are done one at a time, in order.
type Effect struct {
	Action Action
	// Verdict is how things stand, for TellPeer and Settle.
	Verdict Verdict
}

// Action says what an [Effect] is. An arrow gives the event that must follow.
type Action uint8

// The actions.
const (
	AnnouncePostcopy Action = iota // tell the peer of PostcopyEntered
	AskFinish                      // → FinishAnswered
	SayDone
	Check     // see that the loaded guest can still run → Checked
	Resume    // run the guest at the destination → Resumed
	AwaitDone // → DoneHeard, at the latest after a time
	Persist   // tell the operator that an interrupt is not obeyed

	Halt      // stop passing anything on between the QEMUs, for good
	Inspect   // report how the source QEMU stands → Inspected
	TellPeer  // send the failure
	AwaitPeer // → PeerKeeps, PeerUnsure or PeerSilent
	AwaitExit // → DestinationDied, if the destination QEMU exits soon
	// Acknowledge tells the source QEMU that the load has succeeded. It then completes
	// and stays paused, where a failure would make it resume the guest.
	Acknowledge
	Drain  // take the rest of the source QEMU's stream, for the same reason
	HangUp // close the connections to QEMU and to the peer
	Settle // → Settled, Unsettled or CalledOff
)

// stage is how far a machine is in ending the migration.
type stage uint8

const (
	running    stage = iota
	halting          // events that were on their way still count, but start nothing
	consulting       // the peer's verdict is awaited
	settling
	ended
)

// postcopyStage only moves forward.
type postcopyStage uint8

const (
	precopy postcopyStage = iota
	offered
	entered
)

// common is what both machines have.
type common struct {
	control    Control
	setup      Setup
	phase      Phase
	stage      stage
	postcopy   postcopyStage
	sourceDied bool
	arrived    bool
	verdict    Verdict
}

// Phase returns how far the migration has come.
func (m *common) Phase() Phase { return m.phase }

// Verdict returns the result, once the phase is Done or Failed.
func (m *common) Verdict() Verdict { return m.verdict }

// PostcopyEntered says whether the source QEMU is known to have given the guest up.
func (m *common) PostcopyEntered() bool { return m.postcopy == entered }

func (m *common) reach(p Phase) { m.phase = max(m.phase, p) }

func (m *common) committed() bool { return m.phase >= Committed }

func (m *common) do(actions ...Action) (effects []Effect) {
	for _, action := range actions {
		effects = append(effects, Effect{action, m.verdict})
	}
	return effects
}

// fail begins the end. The first cause stands.
func (m *common) fail(cause error) []Effect {
	if m.stage != running {
		return nil
	}
	m.stage = halting
	m.verdict.Cause = cause
	return m.do(Halt, Inspect)
}

// interrupt is fail, unless that would freeze a guest of which each host has a part.
func (m *common) interrupt(cause error) []Effect {
	if m.postcopy != precopy && m.stage == running {
		return m.do(Persist)
	}
	return m.fail(cause)
}

// succeed begins the end of a migration whose guest has moved.
func (m *common) succeed(first ...Action) []Effect {
	m.stage = settling
	m.verdict = Verdict{Owner: AtDestination}
	return m.do(append(first, HangUp, Settle)...)
}

// end fixes the verdict. Under libvirt, the operator must not touch either QEMU.
func (m *common) end(owner Owner, advice Advice) {
	if m.control == Libvirt && owner != AtSource {
		advice = AskLibvirt
	} else if m.control == Libvirt {
		advice = ""
	}
	m.stage, m.phase = ended, Failed
	m.verdict.Owner, m.verdict.Advice = owner, advice
}

// endAtSource is end for a guest that the destination has not run. Where unseen says that
// the source QEMU may have switched to postcopy all the same, the operator is warned.
func (m *common) endAtSource(advice Advice, unseen bool) {
	switch {
	case unseen && advice == "":
		advice = UnlessStranded
	case unseen:
		advice += ". " + UnlessStranded
	}
	m.end(AtSource, advice)
}

// endMoved is end for a migration that has succeeded so far.
func (m *common) endMoved(e Event) {
	if e.Kind == CalledOff {
		m.verdict.Cause = e.Cause
		m.end(AtSource, "")
		return
	}
	m.stage, m.phase = ended, Done
}
