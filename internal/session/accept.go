package session

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// accepted is a lane and its connections. The fields are guarded by state.
type accepted struct {
	lane    *lane.Lane
	attempt uint32
	latest  connection // its conn is nil before the first
	taken   bool       // the lane's goroutine has taken latest, and will close it
	running bool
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
	if !isStream(id) && !isPool(id) && (id != controlLane || rdma != nil) {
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
	a.attempt = max(a.attempt, join.Attempt)
	domain, wasOnRDMA := s.number(rdma), a.latest.domain > 0
	s.state.Unlock()
	if replayed {
		return errors.New("the token has been used before")
	}
	s.fence(a)

	conn, err := accept(domain)
	if err != nil {
		return err
	}
	if rdma != nil && s.encrypts {
		s.encrypt(conn, id, join.Attempt)
	}
	switch status := s.Status(); {
	case rdma != nil && status.Reason != fellBack:
		s.setTransport(RDMA, "")
	case rdma == nil && status.Transport == RDMA && (isPool(id) || wasOnRDMA):
		s.setTransport(TCP, fellBack)
	}
	s.attach(id, s.newConnection(conn, domain))
	return nil
}

// fence ends a lane's latest connection, so that no write from it can land. The caller holds joining.
func (s *Destination) fence(a *accepted) {
	s.state.Lock()
	old, taken := a.latest.conn, a.taken
	a.latest.conn = nil
	s.state.Unlock()
	switch {
	case old == nil:
	case taken:
		old.Abort()
	default:
		old.Close()
	}
}

// number returns a domain's number. The caller holds state.
func (s *Destination) number(rdma fabric.Domain) int {
	if rdma == nil {
		return 0
	}
	if !slices.Contains(s.domains, rdma) {
		s.domains = append(s.domains, rdma)
	}
	return 1 + slices.Index(s.domains, rdma)
}

func (s *Destination) accepted(id int) *accepted {
	s.state.Lock()
	defer s.state.Unlock()
	if s.lanes[id] == nil {
		l := &lane.Lane{Number: id, Inflow: s.inflow}
		if isPool(id) {
			l.Pages = s.handler.Pages()
		} else {
			l.Stream = s.handler.Stream(id - streamLane(0))
		}
		s.lanes[id] = &accepted{lane: l}
	}
	return s.lanes[id]
}

// attach hands a connection to the lane's goroutine, which the first one starts.
func (s *Destination) attach(id int, c connection) {
	a := s.accepted(id)
	s.state.Lock()
	defer s.state.Unlock()
	a.latest, a.taken = c, !a.running
	s.state.Broadcast()
	if a.running {
		return
	}
	a.running = true
	s.workers.Go(func() {
		s.keep(id, a.lane, c, func(ctx context.Context, _ bool) (connection, error) {
			s.state.Lock()
			defer s.state.Unlock()
			if err := s.state.Await(ctx, func() bool { return a.latest.conn != nil && !a.taken }); err != nil {
				return connection{}, err
			}
			a.taken = true
			return a.latest, nil
		})
	})
}
