// Package dest is the receiving side of a migration: it places the pages in the
// guest's memory, and hands the rest of the stream to QEMU.
package dest

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Target is the destination QEMU.
type Target struct {
	// PID is 0 if only a connection can tell.
	PID proc.PID
	// Dial makes one more migration connection.
	Dial func(context.Context) (net.Conn, error)
	// Incoming, if set, controls QEMU, which is to listen on URI.
	Incoming *qmp.Incoming
	URI      string
	// Postcopy means that QEMU has the guest already, and waits for recovery.
	Postcopy bool
	// Confirm, if set, waits for the result where the return path cannot be read.
	Confirm func(context.Context) error
	// Probe, if set, replaces [ramblocks.Probe].
	Probe func(context.Context, ramblocks.Request) ([]ramblocks.Result, error)
}

// Options describe one migration.
type Options struct {
	Target  Target
	Budget  *placement.Budget
	Tracker *report.Tracker
	// Ended is called with the result, once everything is released. A
	// [*report.Unknown] means that the guest may be on either host.
	Ended func(error)
}

// Migration is one migration, and the handler of its session.
type Migration struct {
	Options
	session *session.Destination
	log     *slog.Logger
	held    bool // QEMU does not run the guest by itself
	stays   bool // nor may the proxy, since QEMU has -S
	inbox   chan session.Incoming
	group   *errgroup.Group
	memory  memory
	begun   sync.Once // with the main channel's first bytes

	// fault ends the migration from outside its goroutines.
	fault context.Context
	fail  context.CancelCauseFunc

	opening      sync.Mutex // one step of the set-up at a time; guards the next four
	source       *rdmaproto.Prepare
	onSourceHost bool // true also if the source does not say
	pid          proc.PID
	probed       bool

	state notify.Cond // guards the fields below
	standing
	conns   []net.Conn
	machine string // QEMU's machine type, if QMP has told it
	hint    string // why QEMU may fail to load the guest
}

// standing is how far the migration has come.
type standing struct {
	mute, mayPostcopy bool
	paused, postcopy  bool
	committed         bool // QEMU may have been given the whole guest
	answered          bool // QEMU has told the source that it has loaded the guest
	loaded            bool
	released          bool // QEMU may have been told to run the guest
	finished          bool
}

// New returns the handler for an admitted session.
func New(s *session.Destination, options Options) *Migration {
	m := &Migration{Options: options, session: s, log: s.Log, inbox: make(chan session.Incoming, maxRequests)}
	m.stays = m.Target.PID.StartsPaused()
	m.held = m.Target.Incoming != nil || m.stays
	m.postcopy, m.pid = m.Target.Postcopy, m.Target.PID
	m.fault, m.fail = context.WithCancelCause(context.Background())
	m.memory.init(s, options.Budget, options.Tracker)
	m.Tracker.FollowSession(&s.Session)
	return m
}

// Describe implements [session.Handler].
func (m *Migration) Describe(w *rdmaproto.Welcome) {
	w.Managed, w.Held = m.Target.Incoming != nil, m.held
}

// Sink implements [session.Handler].
func (m *Migration) Sink(channel int) lane.Sink { return &sink{m, channel} }

var errDone = errors.New("done")

// Run implements [session.Handler].
func (m *Migration) Run(ctx context.Context) {
	defer context.AfterFunc(ctx, func() { m.interrupt(context.Cause(ctx)) })()
	err := m.serve()
	if err != nil {
		err = m.conclude(err)
	}
	m.Tracker.End(err)
	m.closeConns()
	m.session.Close()
	m.memory.close()
	m.Ended(err)
}

func (m *Migration) interrupt(cause error) {
	if s := m.now(); s.postcopy && !s.finished {
		m.log.Warn("postcopy has begun, so the migration goes on: stopping it would freeze the guest")
		return
	}
	m.fail(cause)
}

func (m *Migration) now() standing {
	m.state.Lock()
	defer m.state.Unlock()
	return m.standing
}

// serve takes the source's messages. It returns when all its goroutines have.
func (m *Migration) serve() error {
	ctx, cancel := notify.Join(m.fault, m.session.Context())
	defer cancel(nil)
	m.group, ctx = errgroup.WithContext(ctx)
	m.group.Go(func() error {
		<-ctx.Done()
		m.interruptConns()
		return context.Cause(ctx)
	})
	m.group.Go(func() error {
		busy := make(chan struct{}, maxRequests)
		for {
			select {
			case <-ctx.Done():
				return context.Cause(ctx)
			case in := <-m.inbox:
				if err := m.dispatch(ctx, in, busy); err != nil {
					return err
				}
			}
		}
	})
	err := m.group.Wait()
	if m.now().finished {
		return nil
	}
	return err
}

// handle lists the steps of a migration, in their order.
func (m *Migration) handle(ctx context.Context, in session.Incoming) error {
	switch in.Type {
	case rdmaproto.Prepare{}.Type():
		return answer(ctx, in, m.prepare)
	case rdmaproto.Open{}.Type():
		return answer(ctx, in, m.open)
	case rdmaproto.Blocks{}.Type():
		return answer(ctx, in, m.agree)
	case rdmaproto.Register{}.Type():
		return answer(ctx, in, m.memory.register)
	case rdmaproto.Progress{}.Type():
		return answer(ctx, in, m.noteProgress)
	case rdmaproto.Seal{}.Type():
		return answer(ctx, in, m.seal)
	case rdmaproto.Finish{}.Type():
		return answer(ctx, in, m.finish)
	case rdmaproto.Done{}.Type():
		return answer(ctx, in, m.done)
	}
	return in.Decline(ctx)
}

func (m *Migration) noteProgress(_ context.Context, p rdmaproto.Progress) (any, error) {
	m.session.SetSwitchover(p.Switchover)
	m.state.Update(func() { m.paused, m.postcopy = p.Paused, m.postcopy || p.Postcopy })
	m.Tracker.Update(func(r *report.Report) { r.Pass, r.DirtyRate = p.Pass, p.DirtyRate })
	return nil, nil
}
