// Package source is the sending side of a migration. The way of a page is:
//
//	channel.go               read from QEMU into the channel's ring
//	records.go, packets.go   parse the main channel, or a multifd one, in place
//	outbox.go                add the page to a batch, and submit that to the pool
//	package lane             shrink it, send it, and keep it until it is acknowledged
//
// gate.go stops the channels together, and seal.go ends direct placement. governor.go tells the link
// what QEMU is about to decide. setup.go, opening.go and agree.go have what comes before the first
// page, and postcopy.go what lets postcopy follow. Who has the guest is decided by [handover.Source]
// alone, whose effects this file carries out.
package source

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// patience bounds each wait of a migration that has failed, since the guest may be stopped.
const patience = 3 * time.Second

// Options describe one migration.
type Options struct {
	Session session.Config
	// Peer is the HOST:PORT of the destination proxy.
	Peer string
	Host host.Outgoing
	// MaxDowntime, if set, is as far as the downtime limit of a guest that does not converge is raised.
	MaxDowntime time.Duration
	// GuestUUID names the domain to the peer, in place of QEMU's -uuid.
	GuestUUID string
	// Listener is what QEMU has dialled, if its connections were redirected.
	Listener netip.AddrPort
	// Port is where QEMU's connections come from, if it can make more than one.
	Port *intake.Port
	// InTurn, if set, decides when the peer is dialled. It may call dial again after an error.
	InTurn  func(ctx context.Context, dial func() error) error
	Tracker *report.Tracker
	Log     *slog.Logger
}

// Migration is one migration. Give it QEMU's connections with Take, and call Run.
type Migration struct {
	Options
	log  *slog.Logger
	loop *handover.Loop[*handover.Source]

	// work ends, and workers is waited for, when the machine says to halt.
	work    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	// Set-up fills these in. Other workers start later, or wait for agreed.
	ownsPort    bool
	session     *session.Source
	destination rdmaproto.Prepared // zero unless the stream alone has told the peer QEMU's settings
	placing     placing

	connections
	gate gate
	// These steer the link: how far the first pass is, what the channels can hold, and whether the guest waits for some.
	ramSize, reached atomic.Uint64
	rings            atomic.Pointer[rings]
	inPostcopy       atomic.Bool

	replies  replies
	notices  notices
	downtime host.Downtime
}

// New returns a migration that has no connections yet.
func New(options Options) *Migration {
	m := &Migration{Options: options, log: options.Log.With("migration", options.Tracker.Report().ID), downtime: host.Downtime{Max: options.MaxDowntime, Raised: options.Tracker.RaisedDowntime}}
	m.loop = handover.NewLoop(handover.NewSource(m.Host.Control()), m.Tracker.FollowPhases(m.log))
	m.work, m.stop = context.WithCancel(context.Background())
	m.rings.Store(new(rings))
	m.replies.note, m.notices.urgent = m.loop.Note, make(chan struct{}, 1)
	return m
}

// Run carries the migration, and ends its report. An error is a [handover.Verdict].
func (m *Migration) Run(ctx context.Context) error {
	m.spawn(m.setUp)
	err := m.loop.Run(ctx, func(e handover.Effect) { m.do(ctx, e) }).Err()
	m.Tracker.End(err)
	return err
}

// spawn runs a task until the migration halts, which the task's failure brings about.
func (m *Migration) spawn(task func(context.Context) error) {
	m.workers.Go(func() { m.loop.Fail(m.explain(task(m.work))) })
}

// do carries out one of the machine's effects.
func (m *Migration) do(ctx context.Context, e handover.Effect) {
	switch e.Action {
	case handover.AnnouncePostcopy:
		m.notices.urgent <- struct{}{}
	case handover.AskFinish:
		m.spawn(m.finish)
	case handover.SayDone:
		m.sayDone()
	case handover.Persist:
		m.log.Warn("postcopy has begun, so the migration goes on: stopping it would freeze the guest")
	case handover.Halt:
		m.halt()
	case handover.Inspect:
		m.inspect()
	case handover.TellPeer:
		if m.session != nil {
			m.session.TellFailure(e.Verdict)
		}
	case handover.AwaitPeer:
		m.loop.Note(m.session.PeerVerdict(patience))
	case handover.Acknowledge:
		_, _ = m.main.Conn.Write(watch.AppendLoaded(nil)) // a QEMU that has gone needs none
	case handover.Drain:
		discard(m.channels())
	case handover.HangUp:
		m.hangUp(e.Verdict)
	case handover.Settle:
		m.settle(ctx, e.Verdict)
	}
}

// finish lets the destination run the guest.
func (m *Migration) finish(ctx context.Context) error {
	m.readRunState()
	if err := m.session.Call(ctx, rdmaproto.Finish{Paused: m.staysPaused()}, nil); err != nil {
		return err
	}
	if err := m.awaitSeal(ctx); err != nil { // its answer has the last of the report
		return err
	}
	m.loop.Note(handover.FinishAnswered)
	return nil
}

func (m *Migration) sayDone() {
	var done rdmaproto.Done
	if status := m.Host.Status(); !status.StoppedAt.IsZero() && !status.Postcopy && !m.staysPaused() {
		done.DowntimeMS = new(time.Since(status.StoppedAt).Milliseconds())
	}
	m.Tracker.Update(func(r *report.Report) { r.DowntimeMS = done.DowntimeMS })
	m.Tracker.End(nil)
	m.session.ExpectEnd()
	ctx, cancel := context.WithTimeout(m.work, patience)
	defer cancel()
	_ = m.session.Notify(ctx, done) // the guest has moved, whether or not this arrives
}

// halt returns when QEMU's channels are at rest, so that all their events have been sent.
func (m *Migration) halt() {
	m.stop()
	m.state.Update(func() { m.closed = true })
	for _, c := range m.channels() {
		c.interrupt()
	}
	m.workers.Wait()
	m.replies.end()
	for _, c := range m.channels() {
		_ = c.Conn.SetDeadline(time.Time{})
	}
}

func (m *Migration) inspect() {
	// A QEMU that is stalled in switchover would not answer, and the guest is waiting.
	if !m.loop.Is((*handover.Source).Stopped) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		m.Host.Inspect(ctx, m.loop.Note)
	}
	if m.process.Died() {
		m.loop.Note(handover.SourceDied)
	}
	m.loop.Note(handover.Inspected)
}

// hangUp closes the main channel first, and after a failure lets QEMU close the others.
// Package keeper says why.
func (m *Migration) hangUp(v handover.Verdict) {
	if m.main != nil {
		m.main.Close()
	}
	if v.Owner != handover.AtDestination && m.main != nil {
		discard(m.others)
	}
	for _, c := range m.others {
		c.Close()
	}
	if v.Owner == handover.AtDestination { // a failure's downtime does not wait for this
		m.release()
	}
}

func (m *Migration) settle(ctx context.Context, v handover.Verdict) {
	result := m.Host.Settle(ctx, v, m.loop.Note)
	if v.Owner != handover.AtDestination {
		m.release()
	}
	_ = m.loop.Send(result)
}

// release ends the session, and only then frees the rings, which its lanes read.
func (m *Migration) release() {
	if m.session != nil {
		m.session.Close()
	}
	for _, c := range m.channels() {
		c.ring.close()
	}
	m.process.Close()
}

var errCut = errors.New("the source QEMU's stream ended early: its migration was cancelled or has failed, or QEMU has exited")

// explain names the cause of a worker's failure as well as it can.
func (m *Migration) explain(err error) error {
	if err == nil || m.work.Err() != nil {
		return err
	} else if shortage := proc.Shortage(err); shortage != nil {
		return shortage
	} else if !isEnd(err) {
		return err
	}
	if m.Host.Control() == handover.QMP { // QEMU's own account is better, and is on its way
		_ = notify.Sleep(m.work, time.Second)
	}
	return m.cut()
}
