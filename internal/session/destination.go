package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

var errNoSession = errors.New("it has no such migration: that has ended there, or the proxy was restarted")

// Destination is the accepting end of a session.
type Destination struct {
	Session
	Hello  rdmaproto.Hello
	Config Config

	handler   Handler
	listener  fabric.Listener
	accepting sync.WaitGroup
	server    *Server
	inflow    *lane.Inflow
	welcome   rdmaproto.Welcome
	refusal   error // why it was not admitted

	joining      sync.Mutex // one join at a time; taken before state
	helloAttempt uint32     // the latest that was welcomed; guarded by joining

	// Guarded by state.
	decided bool // the first hello has been answered
	lanes   map[int]*accepted
	domains []fabric.Domain
}

func newDestination(config Config, hello rdmaproto.Hello, server *Server) *Destination {
	for _, text := range []*string{&hello.ID, &hello.Host, &hello.GuestUUID} {
		*text = Printable((*text)[:min(len(*text), 255)])
	}
	s := &Destination{Hello: hello, Config: config, server: server, helloAttempt: hello.Attempt, lanes: map[int]*accepted{}}
	s.init(server.Log.With("migration", hello.ID), config.TLS != nil)
	s.secret = make([]byte, rdmaproto.SecretSize)
	s.accepts, s.inflow = true, config.shared().NewInflow()
	rand.Read(s.id[:])
	rand.Read(s.secret)
	s.lanes[controlLane] = &accepted{lane: s.control.lane}
	return s
}

func (s *Destination) negotiate(stream net.Conn) (rdmaproto.Welcome, error) {
	w := rdmaproto.Welcome{
		Host: s.Config.Host, Aliases: s.Config.Aliases, Session: s.id[:], Secret: s.secret,
		Compress: s.Config.Compress, Verify: s.Config.Verify, WholePages: s.Config.wholePages(),
	}
	s.timeout = s.Config.timeout().agree(s.Hello.ResumeTimeoutMS, s.Hello.ResumeTimeoutIsDefault)
	w.ResumeTimeoutMS, w.ResumeTimeoutIsDefault = s.timeout.limit.Milliseconds(), s.timeout.isDefault

	if err := cmp.Or(s.Config.check(), s.exportSecret(stream)); err != nil {
		return w, err
	}
	w.Transport = s.Config.Transport
	insists := w.Transport == RDMA || s.Hello.Transport == RDMA
	switch {
	case s.Hello.Disks: // QEMU would have sent those over TCP too
		w.Transport = TCP
		return w, nil
	case w.Transport == TCP:
		w.NoRDMA = "the destination's transport is tcp"
	case s.Hello.Transport == TCP:
		w.NoRDMA = "the source allows only tcp"
	default:
		err := s.listenForRDMA(stream, &w)
		if err == nil {
			s.setTransport(TCP, "the source did not connect by RDMA")
			return w, nil
		}
		w.NoRDMA = err.Error()
	}
	if insists {
		return w, advice.With(fmt.Errorf("transport rdma is required, but cannot be used: %s", w.NoRDMA), "mend that, or set transport: auto on both sides")
	}
	s.setTransport(TCP, w.NoRDMA)
	return w, nil
}

// attachFirst gives the control lane a connection that has carried a welcome.
func (s *Destination) attachFirst(stream net.Conn) {
	s.state.Update(func() { s.controlClosed = false })
	c := s.newConnection(s.overTCP(stream, controlLane, 0), 0)
	c.first = true
	s.attach(s.accepted(controlLane), c)
}

// Replies returns the lane that takes a channel's bytes back to the source.
func (s *Destination) Replies(channel int) *lane.Lane { return s.accepted(streamLane(channel)).lane }

// AwaitApplied returns once a lane's sink has had the batches up to the one named.
func (s *Destination) AwaitApplied(ctx context.Context, batch rdmaproto.Await) error {
	id := int(batch.Lane)
	if !isStream(id) {
		return fmt.Errorf("the peer waits for lane %d, which is no channel's", id)
	}
	return s.accepted(id).lane.AwaitApplied(ctx, batch.Seq)
}

// Domains returns the domains that RDMA lanes have used. Their numbers count from 1.
func (s *Destination) Domains() []fabric.Domain {
	s.state.Lock()
	defer s.state.Unlock()
	return slices.Clone(s.domains)
}

// Revoke ends all remote access to registered memory, and the pool's connections with it. After an
// error, writes may still land. A session on TCP or encrypted RDMA has never given any, and loses no time here.
func (s *Destination) Revoke() (err error) {
	if !retiresPool(&s.welcome) {
		return nil
	}
	s.joining.Lock()
	defer s.joining.Unlock()
	s.state.Update(func() { s.poolRetired = true })
	for _, domain := range s.Domains() {
		err = errors.Join(err, domain.Revoke())
	}
	return err
}

// Close ends the session. Once it returns, no sink is called any more.
func (s *Destination) Close() {
	s.server.forget(s)
	s.joining.Lock()
	s.ExpectEnd()
	s.joining.Unlock()
	s.hangUp()
	for _, a := range s.lanes {
		a.fence()
	}
	if s.listener != nil {
		s.listener.Close()
	}
	s.accepting.Wait()
}
