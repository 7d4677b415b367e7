// Package tunnel carries one connection between two QEMUs, that of a disk's copy, in a session of
// its own. So it is authenticated, encrypted, compressed and capped as a migration is, and outlives
// a broken link.
package tunnel

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxReply is the most that one read takes of the NBD server, which only acknowledges.
const maxReply = 16 << 10

// Conn is a connection to a QEMU.
type Conn interface {
	net.Conn
	CloseWrite() error
}

// end is one side's QEMU, and the sink of its lane.
type end struct {
	conn  Conn
	bytes *atomic.Uint64 // in both directions
}

// Bytes never fails: if QEMU has gone, the reading side says so.
func (e end) Bytes(p []byte) error {
	e.bytes.Add(uint64(len(p)))
	_, _ = e.conn.Write(p)
	return nil
}

func (e end) EOF() error {
	_ = e.conn.CloseWrite()
	return nil
}

// Read has TCP acknowledge at once. The NBD server of QEMU 7.2 keeps each further reply back until then, by
// Nagle's algorithm. The client sends no more without those, so each round of requests would wait 40 ms.
func (e end) Read(p []byte) (int, error) {
	n, err := e.conn.Read(p)
	if socket, isTCP := e.conn.(*net.TCPConn); isTCP {
		descriptor.Use(socket, func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
	}
	return n, err
}

// pump returns once the peer has all that QEMU has sent, and its end.
func (e end) pump(ctx context.Context, to *lane.Lane) error {
	defer context.AfterFunc(ctx, func() { _ = e.conn.Close() })()
	for {
		size := maxReply
		if to.Link != nil {
			size = min(flow.MaxBatch, to.Link.Plan().Batch)
		}
		batch := lane.NewBatch()
		n, ended := batch.AddRead(e, size)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		e.bytes.Add(uint64(n))
		if ended != nil {
			batch.AddEOF()
		}
		if err := to.Send(ctx, batch); err != nil {
			return err
		}
		if ended != nil {
			return to.Drain(ctx)
		}
	}
}

// Source is the end at the QEMU that has connected.
type Source struct{ session *session.Source }

// Dial has the daemon at address connect to the NBD server that hello names.
func Dial(ctx context.Context, config session.Config, address string, hello rdmaproto.Hello, log *slog.Logger) (Source, error) {
	config.Transport, hello.Disks = session.TCP, true
	s, err := session.Dial(ctx, config, address, hello, log)
	return Source{s}, err
}

// Announce tells the peer how far all disks are. While the link is down, it does nothing.
func (t Source) Announce(ctx context.Context, outlook rdmaproto.Outlook) {
	if t.session.Idle() {
		_ = t.session.Notify(ctx, rdmaproto.Progress{Outlook: &outlook}) // Run reports a session that has ended
	}
}

// Run returns once QEMU has closed conn, or the session has failed. It closes conn.
func (t Source) Run(ctx context.Context, conn Conn, tracker *report.Tracker, bytes *atomic.Uint64) error {
	s := t.session
	tracker.FollowDisk(&s.Session, bytes)
	defer s.Close()
	defer conn.Close() // first, since it may be blocking the sink
	ctx, cancel := notify.Join(ctx, s.Context())
	defer cancel(nil)
	// NBD's server acknowledges each write itself, so no queue misleads QEMU, as with a guest that is paused.
	s.Link.Steer(flow.Goal{Paused: true, Downtime: flow.DefaultDowntime})
	qemu := end{conn, bytes}
	stream, err := s.Connect(ctx, 0, session.WithPages, qemu)
	if err == nil {
		err = qemu.pump(ctx, stream)
	}
	if err != nil {
		s.Abort(rdmaproto.Failure{Cause: err.Error()})
		return err
	}
	s.ExpectEnd()
	_ = s.Notify(ctx, rdmaproto.Done{}) // all has arrived, whether or not this does
	return nil
}

// Destination is the end at the NBD server, and the handler of its session.
type Destination struct {
	end
	session *session.Destination
	tracker *report.Tracker
	ended   func(error)
}

var errDone = errors.New("the source is done")

// New takes over conn. ended is called once everything is released.
func New(s *session.Destination, conn Conn, tracker *report.Tracker, bytes *atomic.Uint64, ended func(error)) *Destination {
	return &Destination{end: end{conn, bytes}, session: s, tracker: tracker, ended: ended}
}

// Describe implements [session.Handler].
func (*Destination) Describe(*rdmaproto.Welcome) {}

// Pages implements [session.Handler].
func (*Destination) Pages() lane.PageSink { return nil }

// Stream implements [session.Handler].
func (t *Destination) Stream(channel int) lane.Sink {
	if channel != 0 {
		return nil
	}
	return t.end
}

// serve takes the source's messages, and returns errDone after the last.
func (t *Destination) serve(ctx context.Context) error {
	for {
		var progress rdmaproto.Progress
		switch in, err := t.session.Receive(ctx); {
		case err != nil:
			return err
		case in.Type == rdmaproto.Done{}.Type():
			return errDone
		case in.Type == progress.Type() && in.Decode(&progress) == nil && progress.Outlook != nil:
			t.tracker.SetDisksOutlook(*progress.Outlook)
		}
	}
}

// Run implements [session.Handler].
func (t *Destination) Run(ctx context.Context) {
	t.tracker.FollowDisk(&t.session.Session, t.bytes)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return t.serve(ctx) })
	group.Go(func() error { return t.pump(ctx, t.session.Replies(0)) })
	err := group.Wait()
	if errors.Is(err, errDone) {
		err = nil
	} else {
		t.session.Abort(rdmaproto.Failure{Cause: err.Error()})
	}
	_ = t.conn.Close()
	t.session.Close()
	t.ended(err)
}
