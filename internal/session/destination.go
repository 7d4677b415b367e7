package session

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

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
	tcpDomain fabric.SoftDomain
	listener  fabric.Listener
	accepting sync.WaitGroup
	forget    func()

	joining sync.Mutex // one join at a time; taken before state

	// Guarded by state.
	lanes   map[int]*accepted
	domains []fabric.Domain // 0 is TCP's
}

// accepted is a lane and its connections. The fields are guarded by state.
type accepted struct {
	lane    *lane.Lane
	attempt uint32
	latest  fabric.Conn // nil before the first
	domain  int
	taken   bool // the lane's goroutine has taken latest, and will close it
	running bool
}

func newDestination(config Config, hello rdmaproto.Hello, log *slog.Logger) *Destination {
	for _, text := range []*string{&hello.ID, &hello.Host, &hello.GuestUUID} {
		*text = Printable((*text)[:min(len(*text), 255)])
	}
	s := &Destination{Hello: hello, Config: config, lanes: map[int]*accepted{}}
	s.init(log.With("migration", hello.ID), config.TLS != nil, func(in Incoming) { s.handler.Handle(in) })
	s.domains, s.secret, s.deaf = []fabric.Domain{&s.tcpDomain}, make([]byte, rdmaproto.SecretSize), true
	rand.Read(s.id[:])
	rand.Read(s.secret)
	s.lanes[controlLane] = &accepted{lane: s.control.lane}
	return s
}

func (s *Destination) negotiate(local net.Addr) (rdmaproto.Welcome, error) {
	w := rdmaproto.Welcome{Host: s.Config.Host, Session: s.id[:], Secret: s.secret}
	timeout := time.Duration(max(0, min(s.Hello.ResumeTimeoutMS, s.Config.ResumeTimeout.Milliseconds()))) * time.Millisecond
	if err := s.agree(s.Config.offer(), s.Hello.Offer, timeout); err != nil {
		return w, err
	}
	w.ResumeTimeoutMS = s.resumeTimeout.Milliseconds()

	var err error
	if w.Transport, w.NoRDMA, err = s.Config.allowedTransport(); err != nil {
		return w, err
	}
	insists := w.Transport == RDMA || s.Hello.Transport == RDMA
	switch {
	case w.NoRDMA != "":
	case w.Transport == TCP:
		w.NoRDMA = "the destination's transport is tcp"
	case s.Hello.Transport == TCP:
		w.NoRDMA = "the source allows only tcp"
	default:
		addr, _ := netip.ParseAddrPort(local.String())
		if s.listener, err = s.Config.RDMA.Listen(addr.Addr(), &s.Counters); err == nil {
			w.RDMA = s.listener.Addrs()
			s.setTransport(TCP, "the source did not connect by RDMA")
			return w, nil
		}
		w.NoRDMA = err.Error()
	}
	if insists {
		return w, fmt.Errorf("transport rdma is required, but cannot be used: %s", w.NoRDMA)
	}
	s.setTransport(TCP, w.NoRDMA)
	return w, nil
}

func (s *Destination) start(control fabric.Conn) {
	s.state.Update(func() { s.deaf = false })
	s.attach(controlLane, control, 0)
	if s.listener != nil {
		s.accepting.Go(s.acceptRDMA)
	}
}

func (s *Destination) acceptRDMA() {
	for {
		request, err := s.listener.Accept()
		if err != nil {
			return
		}
		answered := false
		join, err := rdmaproto.ParseJoin(request.Greeting())
		if err == nil {
			err = s.join(join, request.Domain(), func(domain int) (fabric.Conn, error) {
				answered = true
				return request.Accept(binary.BigEndian.AppendUint16(nil, uint16(domain)))
			})
		}
		if err != nil {
			s.Log.Warn("refused an RDMA connection", "cause", err)
			if !answered {
				request.Reject(err.Error())
			}
		}
	}
}

// join checks a token, fences the lane's old connection, and only then accepts
// the new one. rdma is the domain of an RDMA connection, and nil for TCP.
func (s *Destination) join(join rdmaproto.Join, rdma fabric.Domain, accept func(domain int) (fabric.Conn, error)) error {
	id := int(join.Lane)
	if join.Session != s.id || !join.SignedBy(s.secret) {
		return errors.New("the token is not this migration's")
	}
	if channelOf(id) >= rdmaproto.MaxChannels || rdma != nil && !isBulk(id) || rdma == nil && isBulk(id) && s.Config.Transport == RDMA {
		return fmt.Errorf("lane %d is not allowed on this fabric", id)
	}
	s.joining.Lock()
	defer s.joining.Unlock()
	if s.needless(id) {
		return errNoSession
	}
	a := s.accepted(id)
	s.state.Lock()
	replayed := join.Attempt <= a.attempt
	old, untaken := a.latest, !a.taken
	if !replayed {
		a.attempt, a.latest = join.Attempt, nil
	}
	domain := s.number(rdma)
	s.state.Unlock()
	switch {
	case replayed:
		return errors.New("the token has been used before")
	case old != nil && untaken:
		old.Close()
	case old != nil:
		old.Abort()
	}

	conn, err := accept(domain)
	if err != nil {
		return err
	}
	if isBulk(id) && rdma == nil {
		s.setTransport(TCP, fellBack)
	} else if isBulk(id) && s.Status().Reason != fellBack {
		s.setTransport(RDMA, "")
	}
	s.attach(id, conn, domain)
	return nil
}

// number returns a domain's number. The caller holds state.
func (s *Destination) number(rdma fabric.Domain) int {
	if rdma == nil {
		return 0
	}
	if !slices.Contains(s.domains, rdma) {
		s.domains = append(s.domains, rdma)
	}
	return slices.Index(s.domains, rdma)
}

func (s *Destination) accepted(id int) *accepted {
	s.state.Lock()
	defer s.state.Unlock()
	if s.lanes[id] == nil {
		s.lanes[id] = &accepted{lane: lane.New(s.handler.Sink(channelOf(id)))}
	}
	return s.lanes[id]
}

// attach hands a connection to the lane's goroutine, which the first one starts.
func (s *Destination) attach(id int, conn fabric.Conn, domain int) {
	a := s.accepted(id)
	s.state.Lock()
	defer s.state.Unlock()
	a.latest, a.domain, a.taken = conn, domain, !a.running
	s.state.Broadcast()
	if a.running {
		return
	}
	a.running = true
	s.workers.Go(func() {
		s.keep(id, a.lane, conn, domain, func(ctx context.Context, _ bool) (fabric.Conn, int, error) {
			s.state.Lock()
			defer s.state.Unlock()
			if err := s.state.Await(ctx, func() bool { return a.latest != nil && !a.taken }); err != nil {
				return nil, 0, err
			}
			a.taken = true
			return a.latest, a.domain, nil
		})
	})
}

// Replies returns the lane that takes a channel's bytes back to the source.
func (s *Destination) Replies(channel int) *lane.Lane { return s.accepted(tcpLane(channel)).lane }

// Domains returns the domains that lanes have used, by number. 0 is TCP's.
func (s *Destination) Domains() []fabric.Domain {
	s.state.Lock()
	defer s.state.Unlock()
	return slices.Clone(s.domains)
}

// Revoke ends all remote access to registered memory, and the bulk lanes with it.
func (s *Destination) Revoke() {
	s.joining.Lock()
	defer s.joining.Unlock()
	s.state.Update(func() { s.bulkRetired = true })
	for _, domain := range s.Domains() {
		domain.Revoke()
	}
}

// Close ends the session. Once it returns, no sink is called any more.
func (s *Destination) Close() {
	if s.forget != nil {
		s.forget()
	}
	s.joining.Lock()
	s.ExpectEnd()
	s.joining.Unlock()
	s.hangUp()
	for _, a := range s.lanes {
		if a.latest != nil && !a.taken {
			a.latest.Close()
		}
	}
	if s.listener != nil {
		s.listener.Close()
	}
	s.accepting.Wait()
}
