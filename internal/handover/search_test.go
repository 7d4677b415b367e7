package handover

import (
	"math"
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
	maxFaults := 1
	if os.Getenv("QRDMA_TEST_LONG") != "" {
		maxFaults = math.MaxInt
	}
	states, advised := 0, map[Advice]bool{}
	for _, s := range scenes() {
		search := &search{visits: []visit{{world: newWorld(&s)}}, seen: map[world]bool{}, advised: advised}
		if trace := search.run(maxFaults); trace != "" {
			t.Errorf("%+v:\n%s", s, trace)
		}
		states += len(search.visits)
	}
	t.Logf("%d states in %d scenes", states, len(scenes()))
	for _, advice := range []Advice{ContIfCompleted, QuitDestination, AskDestination, AskBoth, AskBothFromDestination, Recover, UnlessPostcopy + AskBoth, Salvage, AskLibvirt} {
		if !advised[advice] {
			t.Errorf("the search never comes to this advice: %s", advice)
		}
	}
}

var moves = slices.Concat(qemuMoves, senderMoves, receiverMoves)

// search visits the states of one scene, those that take the fewest faults first.
type search struct {
	visits  []visit
	seen    map[world]bool
	advised map[Advice]bool
	scratch world
}

type visit struct {
	world
	parent int
	move   *move
}

// run returns the way to a state that breaks a rule, or "".
func (s *search) run(maxFaults int) (trace string) {
	for count, first := 0, 0; first < len(s.visits); count++ {
		for i := first; i < len(s.visits); i++ {
			atRest := !s.expand(i, moves)
			if broken := s.judge(&s.visits[i].world, atRest, count); broken != "" {
				return s.trace(i) + broken
			}
		}
		for end := len(s.visits); first < end; first++ {
			if count < maxFaults {
				s.expand(first, faults)
			}
		}
	}
	return ""
}

// expand adds the states to which the moves lead, and says whether any leads anywhere.
func (s *search) expand(from int, moves []move) (moved bool) {
	for i := range moves {
		if !moves[i].enabled(&s.visits[from].world) {
			continue
		}
		s.scratch = s.visits[from].world
		moves[i].do(&s.scratch)
		s.scratch.forget()
		if s.scratch == s.visits[from].world {
			continue
		}
		if moved = true; !s.seen[s.scratch] {
			s.seen[s.scratch] = true
			s.visits = append(s.visits, visit{s.scratch, from, &moves[i]})
		}
	}
	return moved
}

func (s *search) judge(w *world, atRest bool, faults int) string {
	if broken := w.doubled(); broken != "" || !atRest {
		return broken
	}
	if faults == 0 && (w.source.phase != Done || w.dest.phase != Done) {
		return "the migration fails without a fault"
	}
	s.advised[w.source.verdict.Advice], s.advised[w.dest.verdict.Advice] = true, true
	return w.misled()
}

func (s *search) trace(i int) (trace string) {
	for ; i > 0; i = s.visits[i].parent {
		trace = s.visits[i].move.name + "\n" + trace
	}
	return trace
}

// doubled is the rule for every state. Where nothing holds the destination back, a QEMU
// that resumes by itself runs beside it, with or without proxies.
func (w *world) doubled() string {
	if w.src.running && w.dst.hasRun && !w.dst.dead && (w.held() || !w.src.resumedItself) {
		return "both QEMUs run the guest"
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
	case v.Advice == Salvage && !w.src.dead:
		return "takes a living QEMU for dead"
	case v.Advice == AskDestination && w.src.running:
		return "says that a running source is paused"
	case v.Owner != AtSource:
	case w.dst.hasRun && !w.dst.diedWithTheGuest:
		return "leaves the guest to the source, and the destination has run it"
	case sender && w.src.dead && !w.diedUnseen:
		return "leaves the guest to a QEMU that has died"
	case sender && v.Advice == "" && !w.src.running && !w.src.dead && !w.src.entered:
		return "leaves the guest paused, and does not say so"
	}
	return ""
}

func TestTheDestinationRefusesARequestOutOfTurn(t *testing.T) {
	for name, kinds := range map[string][]Kind{
		"a second prepare":                 {PrepareAsked, PrepareAsked},
		"a channel before prepare":         {StreamOpened},
		"the blocks before the channel":    {PrepareAsked, TableAsked},
		"the blocks twice":                 {PrepareAsked, StreamOpened, TableAsked, TableAsked},
		"the blocks after the commit":      {PrepareAsked, StreamOpened, Sealed, TableAsked},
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
