package handover

import (
	"cmp"
	"hash/maphash"
	"os"
	"slices"
	"strings"
	"testing"
)

// scenes returns every way in which a migration can be set up.
func scenes() (all []scene) {
	for _, s := range []scene{{from: Bare, to: Bare}, {from: Bare, to: QMP}, {from: QMP, to: Bare}, {from: QMP, to: QMP}, {from: Libvirt, to: Libvirt}} {
		for _, s.dashS = range []bool{false, true} {
			for _, s.returnPath = range []bool{false, true} {
				for _, s.stream = range []visibility{parsed, blind, encrypted} {
					for _, s.postcopy = range []release{none, qemu7, qemu10, qemu11} {
						// libvirt always has -S and a return path. The proxy opens one to a held QEMU, and postcopy has one.
						needsPath := s.from != Bare && s.held() || s.postcopy != none
						if (s.returnPath || !needsPath) && (s.dashS || s.from != Libvirt) {
							all = append(all, s)
						}
						if restricted := s; s.confirms() && !needsPath {
							restricted.restricted = true
							all = append(all, restricted)
						}
					}
				}
			}
		}
	}
	return all
}

// TestNoOrderOfEventsLosesTheGuestOrRunsItTwice visits every state of the model. CI has
// time for one fault in a migration, and the long tests for any number.
func TestNoOrderOfEventsLosesTheGuestOrRunsItTwice(t *testing.T) {
	states, advised := 0, map[Advice]bool{}
	for _, s := range scenes() {
		search := &search{anyFaults: os.Getenv("QRDMA_TEST_LONG") != "", seen: map[[2]uint64]bool{}, advised: advised, path: []world{newWorld(&s)}}
		if trace := search.visit(true); trace != "" {
			t.Errorf("%+v:\n%s", s, trace)
		}
		states += len(search.seen)
	}
	t.Logf("%d states in %d scenes", states, len(scenes()))
	for _, advice := range []Advice{ContIfCompleted, QuitDestination, AskDestination, AskBoth, AskBothFromDestination, Recover, UnlessPostcopy + AskBoth, Salvage, AskLibvirt,
		Restart, RestartOrCont, UnlessStranded} {
		if !advised[advice] {
			t.Errorf("the search never comes to this advice: %s", advice)
		}
	}
}

var moves = slices.Concat(qemuMoves, senderMoves, receiverMoves)

// search visits the states of one scene, depth first.
type search struct {
	anyFaults bool // more than one may strike
	// seen says of each state whether it was come to without a fault. States are too many to
	// keep, so it has 128 bits of hash for each. Two are all but certain never to share them.
	seen    map[[2]uint64]bool
	advised map[Advice]bool
	path    []world // the states that lead to the current one, which is the last
}

var hashSeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

// visit returns the way from the current state to one that breaks a rule, or "".
func (s *search) visit(faultless bool) (trace string) {
	w := &s.path[len(s.path)-1]
	hash := [2]uint64{maphash.Comparable(hashSeeds[0], *w), maphash.Comparable(hashSeeds[1], *w)}
	if wasFaultless, seen := s.seen[hash]; seen && (wasFaultless || !faultless) {
		return ""
	}
	s.seen[hash] = faultless
	moved, trace := s.expand(moves, faultless)
	if trace == "" {
		trace = s.judge(&s.path[len(s.path)-1], !moved, faultless)
	}
	if trace == "" && (faultless || s.anyFaults) {
		_, trace = s.expand(faults, false)
	}
	return trace
}

// expand visits the states to which the moves lead, and says whether any leads anywhere.
func (s *search) expand(moves []move, faultless bool) (moved bool, trace string) {
	from := len(s.path) - 1
	for _, m := range moves {
		if !m.enabled(&s.path[from]) {
			continue
		}
		s.path = append(s.path, s.path[from])
		next := &s.path[from+1]
		m.do(next)
		next.forget()
		if *next != s.path[from] {
			moved, trace = true, s.visit(faultless)
		}
		s.path = s.path[:from+1]
		if trace != "" {
			return true, m.name + "\n" + trace
		}
	}
	return moved, ""
}

func (s *search) judge(w *world, atRest, faultless bool) string {
	if broken := cmp.Or(w.doubled(), w.completedEarly()); broken != "" || !atRest {
		return broken
	}
	if faultless && (w.source.phase != Done || w.dest.phase != Done) {
		return "the migration fails without a fault"
	}
	s.advised[w.source.verdict.Advice], s.advised[w.dest.verdict.Advice] = true, true
	return w.misled()
}

// doubled is a rule for every state. Where nothing holds the destination back and the proxies cannot
// withhold the stream's end, a QEMU that resumes by itself runs beside it.
func (w *world) doubled() string {
	if w.src.running && w.dst.hasRun && !w.dst.dead && (w.held() || w.confirms() || !w.src.resumedItself) {
		return "both QEMUs run the guest"
	}
	return ""
}

// completedEarly is the other. A destination that is not held lacks only the end of the stream then.
func (w *world) completedEarly() string {
	if w.restricted && w.src.completed && (w.dst.given < firstPart || w.held() && w.dst.given < secondPart) {
		return "the source QEMU says completed before the guest has arrived"
	}
	return ""
}

// misled has the rules for a migration that is over.
func (w *world) misled() string {
	for name, side := range map[string]struct {
		*common
		proxy
	}{"sender": {&w.source.common, w.sender}, "receiver": {&w.dest.common, w.receiver}} {
		if side.crashed {
			continue
		}
		if wrong := w.wrong(side.common); wrong != "" {
			return "the " + name + " " + wrong
		}
	}
	if !w.sender.crashed && w.from == QMP && w.src.running && w.dst.hasRun && !w.dst.dead {
		return "the sender has left its QEMU running beside the destination"
	}
	return ""
}

// wrong says how a machine's result would mislead an operator.
func (w *world) wrong(m *common) string {
	v, sender := m.verdict, m == &w.source.common
	split := w.src.entered && !w.src.completed && !w.src.dead && w.dst.inPostcopy && !w.dst.dead
	stranded := w.src.entered && !w.src.completed && !w.src.dead && w.dst.dead
	says := func(words string) bool { return strings.Contains(string(v.Advice), words) }
	leftToLibvirt := w.from == Libvirt && v.Owner == AtSource
	switch {
	case m.stage != ended:
		return "never ends"
	case m.phase == Done && !w.dst.loaded:
		return "reports success, and the destination does not have the guest"
	case m.phase == Done && w.src.running && !w.dst.dead:
		return "reports success, and the source runs the guest"
	case m.phase == Done && w.to == QMP && w.dst.hasRun == w.dashS:
		return "reports success, and the guest is not in the state that was asked for"
	case m.phase == Done:
	case split && v.Advice != AskLibvirt && !strings.Contains(string(v.Advice), string(Recover)):
		return "does not warn that each host has part of the guest"
	case v.Advice == Recover && !w.src.entered && !w.src.dead:
		return "advises a recovery that cannot work"
	case !sender && w.dst.given == 0 && says("migrate-recover"):
		return "advises a recovery, although it has passed on no devices and its QEMU has exited"
	case stranded && !leftToLibvirt && !says("the guest is lost"):
		return "does not say that neither QEMU can run the guest"
	case split && w.to != Libvirt && !w.dst.autostart && !says("then cont the destination"):
		return "advises a recovery that leaves the guest paused"
	case v.Advice == Restart && (!w.dst.dead || !w.src.entered && !w.src.dead):
		return "gives up a guest that a QEMU can still run"
	case v.Advice == Salvage && !w.src.dead:
		return "takes a living QEMU for dead"
	case v.Advice == AskDestination && w.src.running:
		return "says that a running source is paused"
	case v.Owner != AtSource:
	case w.dst.hasRun && !w.dst.diedWithTheGuest:
		return "leaves the guest to the source, and the destination has run it"
	case sender && w.src.dead && !w.diedUnseen:
		return "leaves the guest to a QEMU that has died"
	case sender && (v.Advice == "" || v.Advice == UnlessStranded) && !w.src.running && !w.src.dead && !w.src.entered:
		return "leaves the guest paused, and does not say so"
	}
	return ""
}

func TestAnInterruptComesTooLateOnceALoadedGuestIsReleased(t *testing.T) {
	m := NewSource(QMP)
	for _, kind := range []Kind{StreamOpened, Sealed, LoadAcknowledged, SourceCompleted} {
		_, _ = m.Step(Event{Kind: kind})
	}
	if effects, _ := m.Step(Event{Kind: Interrupted, Cause: errAny}); len(effects) > 0 {
		t.Errorf("the source stops waiting for the destination's answer: %v", effects)
	}
}

func TestTheDestinationRefusesARequestOutOfTurn(t *testing.T) {
	for name, kinds := range map[string][]Kind{
		"a second prepare":                 {PrepareAsked, PrepareAsked},
		"a channel before prepare":         {StreamOpened},
		"the blocks before the channel":    {PrepareAsked, TableAsked},
		"the blocks twice":                 {PrepareAsked, StreamOpened, TableAsked, TableAsked},
		"the blocks after the commit":      {PrepareAsked, StreamOpened, Sealed, TableAsked},
		"an arrival before the commit":     {PrepareAsked, StreamOpened, Arrived},
		"finish before the commit":         {PrepareAsked, StreamOpened, FinishAsked},
		"done before finish is answered":   {PrepareAsked, StreamOpened, Sealed, FinishAsked, DoneHeard},
		"a load before access has ended":   {PrepareAsked, StreamOpened, LoadCompleted},
		"postcopy before access has ended": {PrepareAsked, StreamOpened, PostcopyLoading},
	} {
		m := NewDestination(QMP, true, false)
		for i, kind := range kinds {
			if _, err := m.Step(Event{Kind: kind}); (err != nil) != (i == len(kinds)-1) {
				t.Errorf("%s: step %d gives %v", name, i, err)
			}
		}
	}
}
