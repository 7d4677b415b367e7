// Package source is the sending side of a migration: it reads QEMU's channels,
// lifts out the pages, and hands both to the peer.
package source

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

const noticeInterval = 100 * time.Millisecond

// Options describe one migration.
type Options struct {
	Session session.Config
	// Peer is the HOST:PORT of the destination proxy.
	Peer    string
	Tracker *report.Tracker
	Log     *slog.Logger
	// Keeper, if set, holds the channels that come to a listener.
	Keeper *keeper.Keeper
	// Driver, if set, starts the migration. Otherwise somebody else does.
	Driver *Driver
	// Stopped, if set, says whether the guest is stopped for switchover. The stream
	// tells that too, so it is asked only while the link is down.
	Stopped func(context.Context) bool
}

// Migration is one migration. Give it QEMU's connections with Take, and call Run.
type Migration struct {
	Options
	log      *slog.Logger
	session  *session.Source
	group    *errgroup.Group
	progress progress
	rings    rings

	// fault ends the migration from outside its goroutines.
	fault context.Context
	fail  context.CancelCauseFunc

	sealing chan struct{} // holds a token during a seal, and guards sealed
	sealed  bool

	state   notify.Cond // guards the fields below; main and placing are set once
	pid     proc.PID
	main    *channel
	others  []*channel
	placing *placing
	counted bool // the destination QEMU is set up for just these channels
	agreed  bool // placing is final
	passed  bool // the main channel is past the commit point
	drained bool // the main channel has ended
	closed  bool
}

// New returns a migration that has no connections yet.
func New(options Options) *Migration {
	m := &Migration{Options: options, sealing: make(chan struct{}, 1)}
	m.log, m.progress.tracker = options.Log.With("migration", options.Tracker.Report().ID), options.Tracker
	m.fault, m.fail = context.WithCancelCause(context.Background())
	if m.Driver != nil {
		m.pid, m.Stopped = m.Driver.PID, m.stoppedByQMP
	}
	return m
}

// Run carries the migration, and ends its report. A [*report.Unknown] means that
// the guest may be on either host; after any other error it is the source's.
func (m *Migration) Run(ctx context.Context) (err error) {
	defer func() { m.Tracker.End(err) }()
	defer m.freeRings()
	defer m.failChannels() // unless they are closed by then
	defer context.AfterFunc(ctx, func() { m.interrupt(context.Cause(ctx)) })()

	if err := m.connect(m.fault); err != nil {
		return err
	}
	defer m.session.Close()
	if err := m.carry(); err != nil {
		return m.conclude(err)
	}
	m.closeChannels()
	return nil
}

func (m *Migration) interrupt(cause error) {
	if m.progress.now().postcopy() {
		m.log.Warn("postcopy has begun, so the migration goes on: stopping it would freeze the guest")
		return
	}
	m.fail(cause)
}

func (m *Migration) connect(ctx context.Context) (err error) {
	if m.Driver == nil {
		if err := m.state.Wait(ctx, func() bool { return m.main != nil || len(m.others) > 0 }); err != nil {
			return err
		}
		r := m.Tracker.Report()
		m.Tracker.Restart(r.ID, r.Peer)
	}
	hello := rdmaproto.Hello{ID: m.Tracker.Report().ID, GuestUUID: m.qemu().UUID()}
	if m.session, err = session.Dial(ctx, m.Session, m.Peer, hello, m.log); err != nil {
		return err
	}
	m.Tracker.FollowSession(&m.session.Session)
	m.log.Info("migration started", "peer", m.Peer, "transport", m.session.Status().Transport)
	return nil
}

var errFinished = errors.New("finished")

// carry returns when all its goroutines have, so QEMU's channels are at rest then.
func (m *Migration) carry() error {
	ctx, cancel := notify.Join(m.fault, m.session.Context())
	defer cancel(nil)
	m.group, ctx = errgroup.WithContext(ctx)
	restore := m.interruptChannels(ctx)
	m.group.Go(func() error { return m.explain(ctx, m.migrate(ctx)) })
	m.group.Go(func() error { return m.announce(ctx) })
	err := m.group.Wait()
	restore()
	if !errors.Is(err, errFinished) && !m.completedAnyway() {
		return err
	}
	return nil
}

// migrate is the migration from top to bottom.
func (m *Migration) migrate(ctx context.Context) error {
	completed := m.awaitEnd
	var settings rdmaproto.Prepare
	var err error
	if m.Driver != nil {
		if settings, completed, err = m.drive(ctx); err != nil {
			return err
		}
	}
	pro, err := m.awaitPrologue(ctx)
	if err == nil && m.Driver == nil {
		settings, err = m.prepareFromStream(ctx, pro)
	}
	if err == nil {
		err = m.openChannels(ctx, pro, settings)
	}
	if err == nil && pro.blockList != nil {
		err = m.agree(ctx, pro, settings)
	}
	if err != nil {
		return err
	}
	m.state.Update(func() { m.agreed = true })
	m.group.Go(func() error { return m.explain(ctx, m.pumpMain(ctx, pro)) })
	if err := completed(ctx); err != nil {
		return err
	}
	return m.finish(ctx)
}

func (m *Migration) pumpMain(ctx context.Context, pro *prologue) (err error) {
	c := m.main
	if c.startPlacing(); pro.blockList != nil {
		err = c.pumpRecords(ctx, pro.parser)
	} else {
		err = m.seal(ctx, pro.opaque, true)
	}
	if err == nil {
		m.state.Update(func() { m.passed = true })
		err = c.relayRest(ctx, &m.progress)
	}
	m.state.Update(func() { m.drained = err == nil })
	return err
}

func (c *channel) pump(ctx context.Context) error {
	if c.Kind == stream.ChannelMultifd {
		return c.pumpMultifd(ctx)
	}
	return c.relayRest(ctx, io.Discard)
}

// awaitEnd returns when the stream has ended as that of a completed migration does.
func (m *Migration) awaitEnd(ctx context.Context) error {
	if err := m.state.Wait(ctx, func() bool { return m.drained }); err != nil {
		return err
	}
	m.progress.endReplies()
	if s := m.progress.now(); s.mute || s.told || s.whole && !s.returnPath {
		return nil
	}
	return errCut
}

// finish lets the destination run the guest.
func (m *Migration) finish(ctx context.Context) error {
	// Without a return path, QEMU completes when it has written its last byte.
	if err := m.state.Wait(ctx, func() bool { return m.passed }); err != nil {
		return err
	}
	m.progress.update(func(s *standing) { s.finishing = true })
	s := m.progress.now()
	if err := m.session.Call(ctx, rdmaproto.Finish{Paused: s.paused()}, nil); err != nil {
		return err
	}
	var done rdmaproto.Done
	if m.Driver != nil && !s.paused() && !s.postcopy() {
		done.DowntimeMS = m.Driver.downtime()
	}
	m.Tracker.Update(func(r *report.Report) { r.DowntimeMS = done.DowntimeMS })
	m.Tracker.End(nil)
	m.session.ExpectEnd()
	_ = m.session.Notify(ctx, done) // the guest has moved, whether or not this arrives
	return errFinished
}

// announce keeps the peer, the session and the report up to date.
func (m *Migration) announce(ctx context.Context) error {
	m.Tracker.Follow(func(r *report.Report) {
		n := m.progress.notice(false)
		r.Pass, r.DirtyRate = n.Pass, n.DirtyRate
	})
	var sent rdmaproto.Progress
	for notify.Tick(ctx, noticeInterval) == nil {
		notice := m.progress.notice(m.Stopped != nil && m.session.Broken() && m.Stopped(ctx))
		m.session.SetSwitchover(notice.Switchover)
		// While the link is down, notices must not pile up and block this loop.
		if notice != sent && m.session.Idle() && m.session.Notify(ctx, notice) == nil {
			sent = notice
		}
	}
	return context.Cause(ctx)
}
