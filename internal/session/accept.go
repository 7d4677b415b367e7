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

// accepted is a lane and its connections. All but the lane is guarded by joining.
type accepted struct {
	lane    *lane.Lane
	attempt uint32
	latest  connection
	// offered has latest until the lane's goroutine takes it, and then closes it. It is nil before that goroutine starts.
	offered chan connection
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
	if join.Attempt <= a.attempt {
		return errors.New("the token has been used before")
	}
	a.attempt = join.Attempt
	a.fence()

	domain := s.number(rdma)
	conn, err := accept(domain)
	if err != nil {
		return err
	}
	if rdma != nil && s.EncryptsRDMA {
		s.encrypt(conn, id, join.Attempt)
	}
	switch status := s.Status(); {
	case rdma != nil && status.Reason != fellBack:
		s.setTransport(RDMA, "")
	case rdma == nil && status.Transport == RDMA && (isPool(id) || a.latest.domain > 0):
		s.setTransport(TCP, fellBack)
	}
	s.attach(a, s.newConnection(conn, domain))
	return nil
}

// fence ends the latest connection, so that no write from it can land.
func (a *accepted) fence() {
	select {
	case unused := <-a.offered:
		unused.conn.Close()
	default:
		if a.latest.conn != nil {
			a.latest.conn.Abort()
		}
	}
}

// number returns a domain's number.
func (s *Destination) number(rdma fabric.Domain) int {
	if rdma == nil {
		return 0
	}
	s.state.Lock()
	defer s.state.Unlock()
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
func (s *Destination) attach(a *accepted, c connection) {
	if a.latest = c; a.offered != nil {
		a.offered <- c // the fence has made room
		return
	}
	a.offered = make(chan connection, 1)
	s.workers.Go(func() { s.keep(a.lane, c, a.next) })
}

func (a *accepted) next(ctx context.Context, _ bool) (connection, error) {
	select {
	case c := <-a.offered:
		return c, nil
	case <-ctx.Done():
		return connection{}, context.Cause(ctx)
	}
}
