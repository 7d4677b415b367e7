// Package dest is the receiving side of a migration. What arrives goes one of two ways:
//
//	memory.go   the pool's pages, into a [ram.Store]
//	qemu.go     each channel's stream, to QEMU, whose replies go back on the same lane
//
// requests.go has the source's requests in their order. Who has the guest is decided by
// [handover.Destination] alone, whose effects this file carries out.
package dest

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	verdictTimeout = 3 * time.Second
	// exitTimeout is how long a QEMU whose stream has been cut is given to exit.
	exitTimeout = 2 * time.Second
	// doneTimeout bounds the wait for the source's last word. It lets the source find a
	// silent link and reconnect, since without the reply to finish it must exit with 3.
	doneTimeout = 10 * time.Second
)

// Prober finds the memory behind a guest's blocks, as [ram.Probe] does.
type Prober func(context.Context, ram.Request) ([]ram.Found, error)

// Options describe one migration.
type Options struct {
	Host host.Incoming
	// Probe, if set, replaces [ram.Probe].
	Probe Prober
	// Vet, if set, may fail the migration once QEMU has all its channels, before any page is placed.
	Vet     func() error
	Budget  *placement.Budget
	Tracker *report.Tracker
	// Ended is called once everything is released. An error is a [handover.Verdict].
	Ended func(error)
}

// Migration is one migration, and the handler of its session.
type Migration struct {
	Options
	traits  host.Traits
	session *session.Destination
	log     *slog.Logger
	loop    *handover.Loop[*handover.Destination]
	memory  memory

	// work ends, and workers is waited for, when the machine says to halt.
	work    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	opening sync.Mutex // one step of the set-up at a time; guards the next three
	source  rdmaproto.Prepare
	pid     proc.PID
	process *proc.Process

	state    notify.Cond // guards the fields below
	prepared host.Prepared
	channels []*channel
	fences   uint32 // that QEMU has answered
	hint     string // why QEMU may fail to load the guest
}

// channel is one connection to QEMU.
type channel struct {
	net.Conn
	// These are guarded by state.
	fed   int  // bytes of the source's stream written to it
	ended bool // that stream has ended
}

// New returns the handler for an admitted session.
func New(s *session.Destination, options Options) *Migration {
	m := &Migration{Options: options, traits: options.Host.Traits(), session: s, log: s.Log}
	m.loop = handover.NewLoop(handover.NewDestination(m.traits.Control, m.traits.Held, m.traits.StaysPaused), m.Tracker.FollowPhases(m.log))
	if m.traits.Recovers {
		m.loop.Note(handover.PostcopyEntered)
	}
	m.pid, m.process = m.traits.PID, m.traits.PID.Open()
	m.work, m.stop = context.WithCancel(context.Background())
	m.memory.init(s, options.Budget, options.Tracker)
	m.Tracker.FollowSession(&s.Session)
	return m
}

// Describe implements [session.Handler].
func (m *Migration) Describe(w *rdmaproto.Welcome) {
	w.Managed = m.traits.Control == handover.QMP
	w.Held, w.OneChannel = m.traits.Held, m.traits.OneChannel
	w.DisksInClear = m.Tracker.DisksInClear.Load()
}

// Stream implements [session.Handler].
func (m *Migration) Stream(channel int) lane.Sink { return &sink{migration: m, index: channel} }

// Pages implements [session.Handler].
func (m *Migration) Pages() lane.PageSink {
	// QEMU closes the main channel when its load fails. Whoever reads that may be busy, so each frame looks for itself.
	return &pages{memory: &m.memory, isUnwanted: func() bool {
		main := m.channel(0)
		return main != nil && intake.HungUp(main.Conn)
	}}
}

// Run implements [session.Handler].
func (m *Migration) Run(ctx context.Context) {
	m.spawn(m.serve)
	err := m.loop.Run(ctx, func(e handover.Effect) { m.do(ctx, e) }).Err()
	m.Tracker.End(err)
	m.Ended(err)
}

// spawn runs a task until the migration halts, which the task's failure brings about. Only a
// task or an effect may call it, never a lane's sink: halt may be waiting for the last task.
func (m *Migration) spawn(task func(context.Context) error) {
	m.workers.Go(func() { m.loop.Fail(task(m.work)) })
}

// do carries out one of the machine's effects.
func (m *Migration) do(ctx context.Context, e handover.Effect) {
	switch e.Action {
	case handover.Check:
		m.check()
	case handover.Resume: // it is not interrupted, since that would leave the guest on neither host
		if err := m.Host.Resume(context.Background()); err != nil {
			m.loop.Fail(err)
		} else {
			m.loop.Note(handover.Resumed)
		}
	case handover.AwaitDone:
		m.spawn(func(ctx context.Context) error {
			_ = notify.Sleep(ctx, doneTimeout)
			return m.loop.Send(handover.Event{Kind: handover.DoneHeard})
		})
	case handover.Persist:
		m.log.Warn("postcopy has begun, so the migration goes on: stopping it would freeze the guest")
	case handover.Halt:
		m.halt()
	case handover.Inspect:
		m.loop.Note(handover.Inspected)
	case handover.TellPeer:
		m.session.TellFailure(e.Verdict)
	case handover.AwaitPeer:
		m.loop.Note(m.session.PeerVerdict(verdictTimeout))
	case handover.AwaitExit:
		// A relay in front of QEMU exits too, while the QEMU behind it may wait for a recovery.
		if m.process.IsQEMU() && host.Exits(context.Background(), m.process, exitTimeout) {
			m.loop.Note(handover.DestinationDied)
		}
	case handover.HangUp:
		if failure := m.session.PeerFailure(0); failure != nil && failure.SourceDied {
			m.loop.Note(handover.SourceDied)
		}
		m.Tracker.End(e.Verdict.Err()) // releasing memory is not part of the migration's time
		m.memory.close()
		m.process.Close()
	case handover.Settle:
		_ = m.loop.Send(m.Host.Settle(ctx, e.Verdict))
	}
}

// check looks at a loaded guest once more, while the source can still take it back.
func (m *Migration) check() {
	switch {
	case m.traits.Control != handover.QMP || m.loop.Is((*handover.Destination).PostcopyEntered):
	case m.process.Died():
		m.loadFailed(errors.New("it has exited"))
	default:
		m.loop.Fail(m.memory.settle())
	}
	m.loop.Note(handover.Checked)
}

// halt returns when neither the peer nor the proxy can give QEMU any more.
func (m *Migration) halt() {
	m.stop()
	m.closeChannels()
	m.memory.abandon()
	m.workers.Wait()
	m.closeChannels() // one may have been opened meanwhile
	if !m.loop.Is((*handover.Destination).Finished) {
		_ = m.session.Revoke() // closing the memory reports that
	}
}
