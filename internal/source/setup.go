package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// setUp is the migration up to its first page, and then the main channel's worker.
func (m *Migration) setUp(ctx context.Context) error {
	if err := m.connect(ctx); err != nil {
		return err
	}
	settings, err := m.Host.Configure(ctx, m.Peer, m.session.Welcome)
	if err != nil {
		return err
	}
	// QEMU is started only once the destination is ready, where that order is the proxy's to choose.
	known := settings.Capabilities != nil
	if known {
		m.state.Update(func() {
			m.mayPostcopy = settings.Capabilities["postcopy-ram"] || settings.Capabilities["dirty-bitmaps"]
		})
		if err := m.prepare(ctx, rdmaproto.Prepare{Capabilities: settings.Capabilities, Parameters: settings.Parameters}, nil); err != nil {
			return err
		}
	}
	m.spawn(func(ctx context.Context) error { return m.Host.Follow(ctx, m.loop.Note) })
	pro, err := m.awaitPrologue(ctx)
	if err == nil && !known {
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
	return m.main.pumpMain(ctx, pro)
}

func (m *Migration) connect(ctx context.Context) error {
	if m.Host.Control() != handover.QMP { // the migration begins with QEMU's first connection
		if err := m.state.Wait(ctx, func() bool { return m.main != nil || len(m.others) > 0 }); err != nil {
			return err
		}
		r := m.Tracker.Report()
		m.Tracker.Restart(r.ID, r.Peer)
	}
	hello := rdmaproto.Hello{ID: m.Tracker.Report().ID, GuestUUID: cmp.Or(m.GuestUUID, m.qemu().UUID()), Listener: m.Listener}
	if err := m.dial(ctx, hello); err != nil {
		return err
	}
	s := m.session
	m.Tracker.DisksInClear.Store(s.Welcome.DisksInClear)
	s.Link.Unchanged, s.Link.Saved = &m.Tracker.Unchanged, &m.Tracker.Saved
	m.Tracker.FollowSession(&s.Session)
	m.log.Info("migration started", "peer", m.Peer, "transport", s.Status().Transport)
	m.spawn(s.AwaitFailure)
	m.spawn(m.announce)
	return nil
}

// ErrGivenUp is the cause of a migration that has ended before its turn had come.
var ErrGivenUp = errors.New("the job was ended while it waited its turn")

// dial opens the session. Nobody reads QEMU's channels until then, and a QEMU that is cancelled
// waits for its multifd channels. It has closed the main one by then.
func (m *Migration) dial(ctx context.Context, hello rdmaproto.Hello) error {
	dial := func() (err error) {
		m.session, err = session.Dial(ctx, m.Session, m.Peer, hello, m.log)
		return err
	}
	if m.InTurn == nil {
		return dial()
	}
	defer m.failAtHangUp(ctx, ErrGivenUp)()
	return m.InTurn(ctx, dial)
}

// failAtHangUp notices a QEMU that gives up while nobody reads its stream, until stop is called.
func (m *Migration) failAtHangUp(ctx context.Context, cause error) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	m.spawn(func(context.Context) error {
		for notify.Sleep(ctx, noticeInterval) == nil {
			if m.channels()[0].HungUp() {
				return cause
			}
		}
		return nil
	})
	return stop
}

// prepare readies the destination, and tells it which files the guest runs on.
func (m *Migration) prepare(ctx context.Context, request rdmaproto.Prepare, reply any) error {
	request.BootID = proc.BootID()
	if pid := m.qemu(); pid.IsQEMU() {
		mappings, err := ramblocks.SharedMappings(int(pid))
		request.FilesKnown = err == nil && !pid.RunsOnPrivateFile()
		for _, f := range mappings {
			request.Files = append(request.Files, rdmaproto.FileRange{Device: f.Device, Inode: f.Inode, Offset: f.Offset, Size: f.Size})
		}
	}
	return m.session.Call(ctx, request, reply)
}

func (m *Migration) awaitPrologue(ctx context.Context) (*prologue, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, prologueTimeout, fmt.Errorf("the source QEMU sent no block list within %v", prologueTimeout))
	defer cancel()
	if err := m.state.Wait(ctx, func() bool { return m.main != nil }); err != nil {
		return nil, err
	}
	pro, err := m.main.readPrologue(ctx)
	if err != nil {
		return nil, err
	}
	facts, peer, recovery := pro.parser.Facts(), m.session.Welcome, m.main.Kind == stream.ChannelRecovery
	m.state.Update(func() { m.listed, m.mayPostcopy = true, m.mayPostcopy || facts.Postcopy || recovery })
	setup := handover.Setup{
		Held: peer.Held, Managed: peer.Managed,
		ReturnPath:  facts.ReturnPath || recovery || !pro.answered,
		Unreadable:  !pro.answered,
		MayPostcopy: m.mayPostcopy || !pro.answered && m.Host.Control() != handover.QMP,
	}
	m.replies.open(m.main.Conn, setup)
	return pro, m.loop.Send(handover.Event{Kind: handover.StreamOpened, Setup: setup})
}

// prepareFromStream is prepare with the settings that the stream gives away. Those that
// must match and do not show are checked when they come to matter.
func (m *Migration) prepareFromStream(ctx context.Context, pro *prologue) (qmp.Settings, error) {
	s := qmp.Settings{Capabilities: map[string]bool{}, Parameters: map[string]any{}}
	request, facts := rdmaproto.Prepare{Capabilities: s.Capabilities, Parameters: s.Parameters}, pro.parser.Facts()
	for name, on := range map[string]bool{"x-ignore-shared": facts.IgnoreShared, "postcopy-ram": facts.PostcopyRAM, "dirty-bitmaps": facts.Postcopy && !facts.PostcopyRAM} {
		if on {
			s.Capabilities[name] = true
		}
	}
	if !m.session.Welcome.Managed || m.main.Kind != stream.ChannelMain {
		return s, m.prepare(ctx, request, nil)
	}
	multifd, preempt, err := m.countChannels(ctx)
	if err != nil {
		return s, err
	}
	if s.Capabilities["multifd"] = multifd > 0; multifd > 0 {
		s.Parameters["multifd-channels"] = float64(multifd)
	}
	if preempt {
		s.Capabilities["postcopy-preempt"] = true
	}
	// The acknowledgement does no harm to a QEMU that knows it, and fails any other.
	if facts.ReturnPath {
		var known bool
		if request.SwitchoverAck, known = m.qemu().Mentions("switchover-ack"); !known {
			m.log.Warn("the source QEMU cannot be inspected: if it has switchover-ack on, turn that on at the destination too, or it never switches over")
		}
	}
	if err := m.prepare(ctx, request, &m.destination); err != nil {
		return s, err
	}
	// Newer QEMUs make that channel as postcopy begins. If they cannot connect, they fail with
	// the guest still running. To refuse the channel any later could strand the guest.
	if facts.PostcopyRAM && m.lacksPreempt() && m.ownsPort {
		_ = m.Port.Close()
	}
	return s, nil
}

func (m *Migration) lacksPreempt() bool {
	on, told := m.destination.Capabilities["postcopy-preempt"]
	return told && !on
}

// cut is the error of a stream that has ended early.
func (m *Migration) cut() error {
	m.state.Lock()
	defer m.state.Unlock()
	if m.agreed && m.mayPostcopy && m.lacksPreempt() {
		return fmt.Errorf("%w. If it has postcopy-preempt on, turn that on at the destination too", errCut)
	}
	return errCut
}
