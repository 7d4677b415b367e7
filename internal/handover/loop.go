package handover

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// Machine is a [*Source] or a [*Destination].
type Machine interface {
	Step(Event) ([]Effect, error)
	Phase() Phase
	Verdict() Verdict
}

// Loop owns a machine. Any goroutine may send it events, and one does their effects.
type Loop[M Machine] struct {
	moved func(from, to Phase)

	state   notify.Cond // guards the fields below
	machine M
	effects []Effect
}

// NewLoop returns a loop that calls moved at each change of phase. moved must not block.
func NewLoop[M Machine](machine M, moved func(from, to Phase)) *Loop[M] {
	return &Loop[M]{machine: machine, moved: moved}
}

// Send returns once the machine has taken the event, so what the caller does next is
// known to it. It waits for no effect.
func (l *Loop[M]) Send(e Event) error {
	l.state.Lock()
	defer l.state.Unlock()
	from := l.machine.Phase()
	effects, err := l.machine.Step(e)
	if to := l.machine.Phase(); to != from {
		l.moved(from, to)
	}
	l.effects = append(l.effects, effects...)
	l.state.Broadcast()
	return err
}

// Note is Send for an event that cannot be refused, and has nothing but a kind.
func (l *Loop[M]) Note(kind Kind) { _ = l.Send(Event{Kind: kind}) }

// Fail reports a fault, unless cause is nil.
func (l *Loop[M]) Fail(cause error) {
	if cause != nil {
		_ = l.Send(Event{Kind: Fault, Cause: cause})
	}
}

// Is asks the machine a question.
func (l *Loop[M]) Is(question func(M) bool) bool {
	l.state.Lock()
	defer l.state.Unlock()
	return question(l.machine)
}

// Await waits until the answer to a question is yes.
func (l *Loop[M]) Await(ctx context.Context, question func(M) bool) error {
	return l.state.Wait(ctx, func() bool { return question(l.machine) })
}

// Run does the effects until the migration has ended. The end of ctx is the
// operator's interrupt, which the machine may decline.
func (l *Loop[M]) Run(ctx context.Context, do func(Effect)) Verdict {
	defer context.AfterFunc(ctx, func() { _ = l.Send(Event{Kind: Interrupted, Cause: context.Cause(ctx)}) })()
	l.state.Lock()
	defer l.state.Unlock()
	for l.machine.Phase() < Done {
		_ = l.state.Await(context.Background(), func() bool { return len(l.effects) > 0 })
		next := l.effects[0]
		l.effects = l.effects[1:]
		l.state.Unlock()
		do(next)
		l.state.Lock()
	}
	return l.machine.Verdict()
}
