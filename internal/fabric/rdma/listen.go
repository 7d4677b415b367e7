//go:build cgo

package rdma

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const backlog = 128

type listener struct {
	provider *Provider
	counters *fabric.Counters
	addrs    []string
	ports    []*port
	domains  map[verbs.Device]*domain

	requests chan *request
	closed   chan struct{}
	closing  sync.Once
	serving  sync.WaitGroup
}

// port is one address that is listened on.
type port struct {
	endpoint *verbs.Endpoint
	domain   *domain
}

// Listen implements fabric.Provider.
func (p *Provider) Listen(local netip.Addr, counters *fabric.Counters) (fabric.Listener, error) {
	addrs, err := p.choose(Devices(), local.Unmap())
	if err != nil {
		return nil, err
	}
	l := &listener{provider: p, counters: counters, domains: map[verbs.Device]*domain{},
		requests: make(chan *request), closed: make(chan struct{})}
	for _, addr := range addrs {
		if err := l.listenOn(addr); err != nil {
			l.Close()
			return nil, fmt.Errorf("listen for RDMA on %v: %w", addr, err)
		}
	}
	return l, nil
}

func (l *listener) listenOn(addr netip.Addr) error {
	endpoint, bound, err := l.provider.bind(addr)
	if err != nil {
		return err
	}
	device := endpoint.Device()
	if device == nil {
		endpoint.Close()
		return errors.New("no RDMA device has that address")
	}
	d := l.domains[*device]
	if d == nil {
		if d, err = newDomain(*device); err != nil {
			endpoint.Close()
			return err
		}
		l.domains[*device] = d
	}
	d.own(endpoint)
	p := &port{endpoint, d}
	l.addrs, l.ports = append(l.addrs, bound.String()), append(l.ports, p)
	d.serving.Add(1)
	l.serving.Go(func() { l.serve(p) })
	return nil
}

func (p *Provider) bind(addr netip.Addr) (*verbs.Endpoint, netip.AddrPort, error) {
	first, last := int(p.FirstPort), int(p.LastPort)
	if first == 0 {
		first, last = DefaultFirstPort, DefaultLastPort
	}
	for number := first; number <= last; number++ {
		bound := netip.AddrPortFrom(addr, uint16(number))
		endpoint, err := verbs.NewEndpoint()
		if err != nil {
			return nil, bound, err
		}
		if err = p.configure(endpoint); err == nil {
			err = endpoint.Listen(bound, backlog)
		}
		if err == nil {
			return endpoint, bound, nil
		}
		endpoint.Close()
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil, bound, err
		}
	}
	return nil, netip.AddrPort{}, fmt.Errorf("ports %d to %d are all in use; widen rdma-ports", first, last)
}

func (l *listener) serve(p *port) {
	removed := l.takeRequests(p)
	p.domain.serving.Done()
	if removed {
		for c := range p.domain.snapshotConns() { // their own events may not have come yet
			c.fail(errRemoved)
		}
		// The kernel may wait for the device's resources before it lets it go.
		p.domain.close()
	}
}

func (l *listener) takeRequests(p *port) (removed bool) {
	for {
		event, err := p.endpoint.Next()
		if err != nil || event.Type == verbs.DeviceRemoval {
			return err == nil
		}
		if event.Request == nil {
			continue
		}
		r := &request{listener: l, domain: p.domain, endpoint: event.Request}
		if r.slotSize, r.greeting, err = cutPrivateData(event.Data); err != nil {
			r.Reject(err.Error())
			continue
		}
		select {
		case l.requests <- r:
		case <-l.closed:
			r.Reject("the migration has ended")
		}
	}
}

func (l *listener) Addrs() []string { return l.addrs }

func (l *listener) Accept() (fabric.Request, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.closed:
		return nil, fabric.ErrAborted
	}
}

func (l *listener) Close() {
	l.closing.Do(func() {
		close(l.closed)
		for _, d := range l.domains {
			d.close()
		}
		l.serving.Wait()
	})
}

type request struct {
	listener *listener
	domain   *domain
	endpoint *verbs.Endpoint
	slotSize int
	greeting []byte
}

func (r *request) Greeting() []byte      { return r.greeting }
func (r *request) Domain() fabric.Domain { return r.domain }

func (r *request) Reject(reason string) {
	r.endpoint.Reject(rejectMark + reason)
	r.endpoint.Close()
}

func (r *request) Accept(answer []byte) (fabric.Conn, error) {
	c := newConn(r.listener.provider, r.endpoint, r.listener.counters)
	size := min(r.slotSize, affordableSlot())
	c.maxMessage = smallSlot - creditHeader
	err := r.domain.admit(c, func(pd *verbs.ProtectionDomain) error {
		if err := c.createQueues(pd, smallSlot, size); err != nil {
			return err
		}
		if err := r.endpoint.Accept(appendPrivateData(size, answer)); err != nil {
			return err
		}
		c.start()
		return nil
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}
