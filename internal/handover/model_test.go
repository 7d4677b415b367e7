package handover

// This is the world in which search_test.go runs both machines: a model of each QEMU,
// of libvirt, of the link, and of the code around each machine. It is made of values,
// so that a state can be copied and compared.

import (
	"errors"
	"strings"
)

// scene is how a migration is set up.
type scene struct {
	from, to   Control
	dashS      bool // the destination QEMU has -S
	returnPath bool
	stream     visibility
	restricted bool    // the source QEMU's last write waits for the proxy's read
	postcopy   release // of the source QEMU; none if postcopy is off
}

type visibility uint8

const (
	parsed visibility = iota
	blind             // the return path can be read, and the stream cannot
	encrypted
)

// release says when a QEMU that switches to postcopy stops being able to resume.
type release uint8

const (
	none   release = iota
	qemu7          // before it sends the package
	qemu10         // once it has written past the package
	qemu11         // once the destination has answered the package's PING
)

func (s scene) held() bool { return s.dashS || s.to != Bare }

// confirms says whether the source proxy stands in for a return path.
func (s scene) confirms() bool { return s.from == Bare && !s.returnPath && s.stream == parsed }

// The stream has up to three parts that matter. In precopy they are the end of RAM and
// the devices. In postcopy they are the package, the next bytes, and the last pages.
const firstPart, secondPart, thirdPart = 1, 2, 3

// The return path has two messages.
const (
	pong = 1 << iota
	shut
)

type sourceQEMU struct {
	running, everStopped bool
	switched, entered    bool // to postcopy
	written, heard       uint8
	// How its migration has ended.
	completed, failed, dead bool
	resumedItself           bool
}

func (q sourceQEMU) ended() bool { return q.completed || q.failed || q.dead }

type destinationQEMU struct {
	given, said            uint8
	autostart, hasRun      bool
	inPostcopy, loaded     bool
	dead, diedWithTheGuest bool
}

// proxy is what surrounds a machine.
type proxy struct {
	effects string // two bytes each: the action, and the owner in its verdict
	inbox   string // control messages on their way here
	peer    Kind   // the peer's verdict, or 0

	halted, hungUp, crashed bool
}

func (p proxy) works() bool { return !p.halted && !p.crashed }

// heedsInterrupt keeps the states finite. Another interrupt would only repeat a warning that is still due.
func (p proxy) heedsInterrupt() bool {
	return p.works() && !strings.Contains(p.effects, string([]byte{byte(Persist), byte(Unknown)}))
}

// Control messages.
const (
	askSeal, askSealForPostcopy, sealReply = 's', 'S', 'r'
	notice, askFinish, finishReply, done   = 'n', 'f', 'a', 'd'
	askArrival, arrivalReply               = 'A', 'R'
	keeps, unsure, died                    = 'k', 'u', 'x'
)

var (
	messages = map[Action]byte{AnnouncePostcopy: notice, AskFinish: askFinish, SayDone: done}
	events   = map[byte]Kind{notice: PostcopyEntered, askFinish: FinishAsked, done: DoneHeard, keeps: Fault, unsure: Fault, died: Fault}
	verdicts = map[byte]Kind{keeps: PeerKeeps, unsure: PeerUnsure, died: SourceDied}
)

type world struct {
	*scene
	source   Source
	dest     Destination
	sender   proxy
	receiver proxy
	src      sourceQEMU
	dst      destinationQEMU

	sealAsked, sawEnd, finishAnswered bool
	// sealInStream means that the seal is ahead of the stream's bytes, and finishAhead that the request to finish has overtaken it.
	sealInStream, finishAhead bool
	forwarded, passedBack     uint8
	linkDead, libvirtDone     bool
	// asking is how far QEMU had written when the sender stopped at what looks like the description. Before the second part, that is forged.
	asking               uint8
	forged, arrivalAsked bool
	// reading means that the sender takes the description.
	reading    bool
	diedUnseen bool // the source QEMU died after its proxy's verdict
}

var errAny = errors.New("a cause")

func newWorld(s *scene) world {
	w := world{scene: s, source: *NewSource(s.from), dest: *NewDestination(s.to, s.held(), s.dashS)}
	w.src.running, w.dst.autostart = true, !s.held()
	setup := Setup{
		Held: s.held(), Managed: s.to == QMP,
		ReturnPath: s.returnPath || s.stream == encrypted, Unreadable: s.stream == encrypted,
		MayPostcopy: s.postcopy != none || s.stream == encrypted && s.from != QMP,
	}
	w.step(&w.source, &w.sender, Event{Kind: StreamOpened, Setup: setup})
	w.atDest(PrepareAsked)
	w.step(&w.dest, &w.receiver, Event{Kind: StreamOpened, Setup: setup})
	return w
}

func (w *world) step(m Machine, p *proxy, e Event) {
	e.Cause = errAny
	effects, err := m.Step(e)
	if err != nil {
		panic(err) // the model's peers keep to the protocol
	}
	for _, effect := range effects {
		p.effects += string([]byte{byte(effect.Action), byte(effect.Verdict.Owner)})
	}
}

func (w *world) atSource(kind Kind) { w.step(&w.source, &w.sender, Event{Kind: kind}) }
func (w *world) atDest(kind Kind)   { w.step(&w.dest, &w.receiver, Event{Kind: kind}) }

// forget clears what can no longer matter, so that states which differ only there are one.
func (w *world) forget() {
	for _, p := range []*proxy{&w.sender, &w.receiver} {
		if w.linkDead || p.crashed || p.hungUp {
			p.inbox = ""
		} else if p.halted { // only a verdict still counts
			p.inbox = strings.TrimLeft(p.inbox, string([]byte{askSeal, askSealForPostcopy, sealReply, notice, askFinish, finishReply, done, askArrival, arrivalReply}))
		}
	}
	if w.sender.crashed || w.source.stage == ended {
		w.source = Source{common: w.source.result(&w.sender)}
	}
	if w.receiver.crashed || w.dest.stage == ended {
		w.dest = Destination{common: w.dest.result(&w.receiver)}
	}
	if !w.sender.works() {
		w.sealAsked, w.passedBack = false, w.dst.said
		w.asking, w.forged = 0, false
		w.sawEnd = w.sawEnd && w.receiver.works()
	}
	if !w.receiver.works() {
		w.finishAnswered, w.finishAhead, w.arrivalAsked = false, false, false
	}
	if !w.receiver.works() || w.linkDead {
		w.sealInStream = false
	}
	if !w.sender.works() && (!w.receiver.works() || w.linkDead) {
		w.forwarded = 0
	}
	if w.socketClosed() && (w.receiver.hungUp || w.receiver.crashed) {
		w.linkDead = true
	}
}

func (m *common) result(p *proxy) common {
	if p.peer = 0; p.crashed {
		return common{stage: ended}
	}
	return common{stage: ended, phase: m.phase, verdict: Verdict{Owner: m.verdict.Owner, Advice: m.verdict.Advice}}
}

func (w *world) lastPart() uint8 {
	if w.src.switched {
		return thirdPart
	}
	return secondPart
}

// forwardable returns how much of the stream the sender may pass on.
func (w *world) forwardable() uint8 {
	if w.confirms() && !w.held() && (!w.sawEnd || !w.src.completed) {
		return min(w.src.written, firstPart)
	}
	return w.src.written
}

func (w *world) socketClosed() bool { return w.sender.hungUp || w.sender.crashed }

// move is something that can happen next.
type move struct {
	name    string
	enabled func(*world) bool
	do      func(*world)
}

func (w *world) stopSource() { w.src.running, w.src.everStopped = false, true }

func (w *world) failSource() {
	w.src.failed = true
	if !w.src.entered && !w.src.running {
		w.src.running, w.src.resumedItself = true, true
	}
}

func (w *world) contDest() {
	w.dst.autostart = true
	w.dst.hasRun = w.dst.hasRun || !w.dst.dead && (w.dst.loaded || w.dst.inPostcopy)
}

func (w *world) sourceWrites() bool { return !w.src.ended() && !w.socketClosed() }

// owesAnswer says whether the source QEMU has a reply in its socket that it has not acted on.
func (w *world) owesAnswer() bool {
	q := w.src
	return q.heard&shut != 0 && q.written == w.lastPart() || q.heard&pong != 0 && q.written >= secondPart && !q.entered
}

var qemuMoves = []move{
	{"the source stops for switchover", func(w *world) bool { return w.sourceWrites() && w.src.written == 0 },
		func(w *world) { w.stopSource(); w.src.written++ }},
	{"the source switches to postcopy", func(w *world) bool { return w.sourceWrites() && w.src.written == 0 && w.postcopy != none },
		func(w *world) {
			w.stopSource()
			w.src.written, w.src.switched, w.src.entered = firstPart, true, w.postcopy == qemu7
		}},
	{"the source writes on", func(w *world) bool {
		return w.sourceWrites() && (w.src.written == firstPart || w.src.written == secondPart && w.src.entered)
	}, func(w *world) {
		w.src.written++
		w.src.entered = w.src.entered || w.src.switched && w.postcopy == qemu10
		w.src.completed = !w.returnPath && !w.restricted
	}},
	{"the source writes its description", func(w *world) bool { return w.sourceWrites() && w.src.written == secondPart && w.reading },
		func(w *world) { w.src.completed = true }},
	{"the source acts on a reply", func(w *world) bool { return !w.src.ended() && w.owesAnswer() },
		func(w *world) {
			w.src.completed = w.src.heard&shut != 0 && w.src.written == w.lastPart()
			w.src.entered = w.src.switched
		}},
	{"the source finds its socket closed", func(w *world) bool {
		// Only where it can be asked does the proxy not count on QEMU to read its socket first.
		return !w.src.ended() && w.socketClosed() && (!w.owesAnswer() || w.from != Bare && w.src.heard&shut == 0)
	}, (*world).failSource},

	{"the destination enters postcopy", func(w *world) bool { return !w.dst.dead && w.src.switched && w.dst.given > 0 && !w.dst.inPostcopy },
		func(w *world) {
			w.dst.inPostcopy, w.dst.hasRun = true, w.dst.autostart
			w.dst.said |= pong
		}},
	{"the destination loads the guest", func(w *world) bool {
		return !w.dst.dead && w.dst.given == w.lastPart() && w.dst.inPostcopy == w.src.switched && !w.dst.loaded
	}, func(w *world) {
		w.dst.loaded, w.dst.hasRun = true, w.dst.autostart
		w.dst.said |= shut
	}},

	{"a platform runs the guest", func(w *world) bool { return w.restricted && w.to == Bare && w.src.completed }, (*world).contDest},
	{"libvirt runs the guest in postcopy", func(w *world) bool { return w.from == Libvirt && w.src.entered && w.dst.inPostcopy },
		(*world).contDest},
	{"libvirt ends the job", func(w *world) bool {
		return w.from == Libvirt && !w.libvirtDone && w.src.ended() && (!w.src.entered || w.src.completed || w.src.dead && w.dst.loaded)
	}, func(w *world) {
		if w.libvirtDone = true; (w.src.completed || w.src.entered) && !w.dst.dead {
			w.contDest()
		} else {
			w.dst.dead, w.src.running = true, !w.src.dead && !w.src.entered
		}
	}},
}

var senderMoves = []move{
	{"the sender asks for the seal", func(w *world) bool {
		return w.sender.works() && !w.sealAsked && (w.stream != parsed || w.src.written > 0)
	}, func(w *world) {
		message := askSeal
		if w.sealAsked = true; w.stream == parsed {
			w.atSource(GuestStopped)
		}
		if w.stream == parsed && w.src.switched {
			w.atSource(PostcopyOffered)
			message = askSealForPostcopy
		}
		w.receiver.inbox += string(message)
	}},
	{"the sender seals in the stream", func(w *world) bool {
		return w.sender.works() && !w.sealAsked && w.stream == parsed && w.src.written > 0 && !w.src.switched
	}, func(w *world) {
		w.sealAsked, w.sealInStream = true, true
		w.atSource(GuestStopped)
		w.atSource(Sealed)
	}},
	{"the sender forwards", func(w *world) bool {
		return w.sender.works() && w.source.committed() && w.forwarded < w.forwardable() && w.asking == 0
	}, func(w *world) { w.forwarded++ }},
	{"the sender stops at what looks like the description", func(w *world) bool {
		isDue := w.src.written == secondPart && !w.reading || w.src.written == firstPart && !w.forged
		return w.sender.works() && w.confirms() && w.source.committed() && !w.sawEnd && w.asking == 0 && w.forwarded == w.forwardable() && isDue
	}, func(w *world) {
		w.asking, w.forged = w.src.written, true
		w.receiver.inbox += string(askArrival)
	}},
	{"the sender passes a reply on", func(w *world) bool {
		return w.sender.works() && !w.linkDead && !w.sawEnd && w.returnPath && !w.src.ended() && w.src.heard != w.passedBack
	}, func(w *world) {
		next := w.passedBack &^ w.src.heard
		next &= -next
		if w.src.heard |= next; next == shut && w.stream != encrypted {
			w.atSource(LoadAcknowledged)
		}
	}},
	{"the sender sees postcopy in the stream", func(w *world) bool {
		return w.sender.works() && w.from != QMP && w.stream == parsed && w.forwarded >= secondPart && w.src.heard&pong != 0
	}, func(w *world) { w.atSource(PostcopyEntered) }},
	{"the sender sees the stream end", func(w *world) bool {
		return w.sender.works() && !w.sawEnd && w.src.ended() && w.asking == 0 && w.forwarded == w.forwardable() && (w.stream == parsed || w.source.committed())
	}, func(w *world) {
		switch w.sawEnd = true; {
		case !w.source.committed():
			w.atSource(Fault)
		case w.src.written == w.lastPart() && (w.src.completed || !w.confirms()):
			w.atSource(StreamEnded)
		default:
			w.atSource(StreamCut)
		}
	}},
	{"the sender asks QMP", func(w *world) bool { return w.sender.works() && w.from == QMP }, func(w *world) {
		if !w.src.dead {
			w.reportSource()
		}
		if w.src.dead || w.src.failed {
			w.atSource(Fault)
		} else if w.src.completed {
			w.atSource(SourceCompleted)
		}
	}},
	{"the sender gets a message", func(w *world) bool { return w.canReceive(w.sender) }, func(w *world) {
		switch message := w.sender.receive(); {
		case w.sender.halted:
		case message == sealReply && w.stream == parsed:
			w.atSource(Sealed)
		case message == sealReply:
			w.atSource(SealedBlind)
		case message == arrivalReply:
			w.atSource(Arrived)
			w.reading, w.asking = w.asking == secondPart, 0
		case message == finishReply:
			w.atSource(FinishAnswered)
		default:
			w.atSource(Fault)
		}
	}},
	{"the sender gives the peer up", func(w *world) bool { return w.sender.works() && w.lost(w.receiver) },
		func(w *world) { w.atSource(Fault) }},
	{"the sender does an effect", func(w *world) bool { return w.canDo(w.sender, &w.source.common) }, (*world).doAtSource},
	{"the sender stops waiting for a verdict", func(w *world) bool { return w.sender.next() == AwaitPeer },
		func(w *world) { w.sender.pop(); w.atSource(PeerSilent) }},
}

var receiverMoves = []move{
	{"the receiver finds the seal in the stream", func(w *world) bool { return w.sealInStream },
		func(w *world) { w.sealInStream = false; w.atDest(Sealed) }},
	{"the receiver takes up a request to finish", func(w *world) bool { return w.finishAhead && w.dest.Committed() },
		func(w *world) { w.finishAhead = false; w.atDest(FinishAsked) }},
	{"the receiver feeds QEMU", func(w *world) bool {
		return w.receiver.works() && !w.linkDead && !w.sealInStream && w.dst.given < w.forwarded
	}, func(w *world) { w.dst.given++ }},
	{"the receiver reads a reply", func(w *world) bool { return w.receiver.works() && w.passedBack != w.dst.said }, func(w *world) {
		next := w.dst.said &^ w.passedBack
		next &= -next
		if w.passedBack |= next; next == shut && w.stream != encrypted {
			w.atDest(LoadAcknowledged)
		}
	}},
	{"the receiver asks how QEMU stands", func(w *world) bool { return w.receiver.works() }, func(w *world) {
		asks := w.to == QMP || w.stream == encrypted
		switch {
		case w.dst.dead && !w.dest.loaded && (asks || w.dst.said&shut == 0):
			w.atDest(LoadFailed)
		case w.dst.dead:
		case w.dst.loaded && asks && (w.to != Libvirt || w.libvirtDone):
			w.atDest(LoadCompleted)
		case w.dst.inPostcopy && w.to == QMP:
			w.atDest(PostcopyLoading)
		}
	}},
	{"the receiver gets a message", func(w *world) bool { return w.canReceive(w.receiver) }, func(w *world) {
		switch message := w.receiver.receive(); {
		case w.receiver.halted:
		case message == askFinish && !w.dest.Committed():
			w.finishAhead = true
		case message == askArrival:
			w.arrivalAsked = true
		case message == askSeal || message == askSealForPostcopy:
			if message == askSealForPostcopy {
				w.atDest(PostcopyOffered)
			}
			w.atDest(Sealed)
			w.sender.inbox += string(sealReply)
		default:
			w.atDest(events[message])
		}
	}},
	{"the receiver confirms the arrival", func(w *world) bool {
		return w.arrivalAsked && w.dest.Committed() && w.dst.given >= w.forwarded && (!w.dst.dead || w.dest.Loaded())
	}, func(w *world) {
		w.arrivalAsked = false
		w.atDest(Arrived)
		w.sender.inbox += string(arrivalReply)
	}},
	{"the receiver answers finish", func(w *world) bool { return w.receiver.works() && w.dest.Finished() && !w.finishAnswered },
		func(w *world) { w.finishAnswered = true; w.sender.inbox += string(finishReply) }},
	{"the receiver gives the peer up", func(w *world) bool { return w.receiver.works() && w.lost(w.sender) },
		func(w *world) { w.atDest(Fault) }},
	{"the receiver does an effect", func(w *world) bool { return w.canDo(w.receiver, &w.dest.common) }, (*world).doAtDest},
	{"the receiver stops waiting for a verdict", func(w *world) bool { return w.receiver.next() == AwaitPeer },
		func(w *world) { w.receiver.pop(); w.atDest(PeerSilent) }},
	// QEMU gives up on a stream that ends early.
	{"the destination finds its stream cut before postcopy's devices", (*world).lacksDevices, func(w *world) { w.dst.dead = true }},
	{"the destination finds its stream cut", func(w *world) bool {
		return !w.dst.dead && !w.src.switched && w.dst.given < w.lastPart() && (!w.receiver.works() || w.sawEnd && w.dst.given == w.src.written) ||
			!w.dst.dead && w.src.switched && w.sawEnd && w.src.written < thirdPart && w.receiver.works() && w.stream == encrypted && w.from != QMP
	}, func(w *world) {
		if w.src.switched { // it waits for a recovery, and closes its channel
			w.atDest(Fault)
		} else {
			w.dst.dead = true
		}
	}},
}

var faults = []move{
	{"the link dies", func(w *world) bool { return !w.linkDead }, func(w *world) { w.linkDead = true }},
	{"the sender crashes", func(w *world) bool { return !w.sender.crashed && w.source.stage != ended }, func(w *world) { w.sender = proxy{crashed: true} }},
	{"the receiver crashes", func(w *world) bool { return !w.receiver.crashed && w.dest.stage != ended }, func(w *world) { w.receiver = proxy{crashed: true} }},
	{"the sender is interrupted", func(w *world) bool { return w.sender.heedsInterrupt() }, func(w *world) { w.atSource(Interrupted) }},
	{"the receiver is interrupted", func(w *world) bool { return w.receiver.heedsInterrupt() }, func(w *world) { w.atDest(Interrupted) }},
	{"the sender meets an error", func(w *world) bool { return w.sender.works() }, func(w *world) { w.atSource(Fault) }},
	{"the receiver meets an error", func(w *world) bool { return w.receiver.works() }, func(w *world) { w.atDest(Fault) }},
	{"the migration is cancelled", func(w *world) bool {
		// To a proxy that cannot ask, a cancellation this late looks just like completion.
		unseen := w.from == Bare && (w.src.heard != 0 || w.stream == encrypted && w.src.written == w.lastPart())
		return !w.src.ended() && !w.src.entered && !unseen
	}, (*world).failSource},
	{"the source QEMU dies", func(w *world) bool { return !w.src.dead && !w.libvirtDone },
		func(w *world) { w.src.dead, w.src.running, w.diedUnseen = true, false, w.source.stage > halting }},
	{"the destination QEMU dies", func(w *world) bool { return !w.dst.dead },
		func(w *world) { w.dst.dead, w.dst.diedWithTheGuest = true, w.dst.hasRun }},
}

// lacksDevices says whether the destination QEMU is about to exit although the source has switched to
// postcopy. It waits for a recovery only once it has the package.
func (w *world) lacksDevices() bool {
	return !w.dst.dead && w.src.switched && w.dst.given == 0 && !w.receiver.works()
}

func (w *world) lost(peer proxy) bool { return w.linkDead || peer.crashed || peer.hungUp }

func (w *world) canReceive(p proxy) bool {
	return p.inbox != "" && !w.linkDead && !p.crashed && !p.hungUp
}

func (p *proxy) receive() byte {
	message := p.inbox[0]
	p.inbox = p.inbox[1:]
	if verdict, is := verdicts[message]; is {
		p.peer = verdict
	}
	return message
}

const noAction Action = 255

func (p proxy) next() Action {
	if p.effects == "" {
		return noAction
	}
	return Action(p.effects[0])
}

func (p *proxy) pop() (Action, Owner) {
	action, owner := p.next(), Owner(p.effects[1])
	p.effects = p.effects[2:]
	return action, owner
}

// canDo says whether the next effect has nothing to wait for.
func (w *world) canDo(p proxy, m *common) bool {
	switch p.next() {
	case AwaitPeer:
		return p.peer != 0
	case AwaitExit:
		return !w.lacksDevices() && (w.dst.dead || w.src.switched || w.dst.given == w.lastPart())
	case Settle:
		moved := m.verdict.Owner == AtDestination
		awaitsLibvirt := m.control == Libvirt && moved && !w.libvirtDone && !w.src.entered
		awaitsQEMU := m == &w.source.common && m.control == QMP && !moved && !w.src.ended()
		return !awaitsLibvirt && !awaitsQEMU
	}
	return p.effects != ""
}

func (w *world) reportSource() {
	if w.src.everStopped {
		w.atSource(GuestStopped)
	}
	if w.src.entered {
		w.atSource(PostcopyEntered)
	}
}

func verdictMessage(owner Owner, sourceDied bool) string {
	switch {
	case sourceDied:
		return string(died)
	case owner == AtSource:
		return string(keeps)
	}
	return string(unsure)
}

func (w *world) doAtSource() {
	switch action, owner := w.sender.pop(); action {
	case AnnouncePostcopy, AskFinish, SayDone:
		w.receiver.inbox += string(messages[action])
	case Halt:
		w.sender.halted = true
	case Inspect:
		w.inspectSource()
	case TellPeer:
		w.receiver.inbox += verdictMessage(owner, w.source.verdict.SourceDied)
	case AwaitPeer:
		w.atSource(w.sender.peer)
	case Acknowledge:
		w.src.heard |= shut
	case Drain:
		w.reading = w.restricted
	case HangUp:
		w.sender.hungUp = true
	case Settle:
		w.settleSource(owner)
	}
}

func (w *world) inspectSource() {
	switch {
	case w.src.dead:
		w.atSource(SourceDied)
	case w.source.Stopped() || w.from == Bare:
	case w.from == QMP && w.src.everStopped, w.src.entered:
		w.reportSource()
	case w.src.running:
		w.atSource(GuestRuns)
	}
	w.atSource(Inspected)
}

func (w *world) settleSource(owner Owner) {
	switch {
	case owner == AtDestination && w.from == Libvirt && w.src.running:
		w.atSource(CalledOff)
		return
	case owner == AtDestination || w.from != QMP:
	case w.src.dead:
		w.atSource(SourceDied)
	case w.src.entered:
		w.atSource(PostcopyEntered)
	case owner == AtSource && !w.src.running:
		w.src.running, w.src.resumedItself = true, false
	case owner != AtSource:
		w.src.running = false
	}
	w.atSource(Settled)
}

func (w *world) doAtDest() {
	switch action, owner := w.receiver.pop(); action {
	case Check:
		if w.dst.dead && w.to == QMP && !w.dest.PostcopyEntered() {
			w.atDest(LoadFailed)
		}
		w.atDest(Checked)
	case Resume:
		if w.contDest(); w.dst.dead {
			w.atDest(Fault)
		} else {
			w.atDest(Resumed)
		}
	case Halt:
		w.receiver.halted = true
	case Inspect:
		w.atDest(Inspected)
	case TellPeer:
		w.sender.inbox += verdictMessage(owner, false)
	case AwaitPeer:
		w.atDest(map[bool]Kind{true: PeerKeeps, false: PeerUnsure}[w.receiver.peer == PeerKeeps])
	case AwaitExit:
		if w.dst.dead {
			w.atDest(DestinationDied)
		}
	case HangUp:
		if w.receiver.hungUp = true; w.receiver.peer == SourceDied {
			w.atDest(SourceDied)
		}
	case Settle:
		if owner == AtDestination && w.to == Libvirt && w.dst.dead {
			w.atDest(CalledOff)
		} else {
			w.atDest(Settled)
		}
	}
}
