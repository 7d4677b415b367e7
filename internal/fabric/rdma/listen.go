package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const (
	backlog = 128
	// rnrTimer is 0.64 ms. A WRITE that faults waits for it, and rdma_cm's own is 655 ms.
	rnrTimer = 12
)

type listener struct {
	provider *Provider
	options  fabric.Options
	addrs    []string
	domains  map[verbs.Device]*domain

	requests chan *request
	closed   chan struct{}
	closing  sync.Once
	serving  sync.WaitGroup
}

// Listen implements fabric.Provider.
func (p *Provider) Listen(local netip.Addr, peers []netip.Addr, options fabric.Options) (fabric.Listener, error) {
	addrs, err := p.choose(local.Unmap(), peers)
	if err != nil {
		return nil, err
	}
	l := &listener{provider: p, options: options, domains: map[verbs.Device]*domain{},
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
	endpoint, bound, err := l.provider.listenOnFreePort(addr)
	if err != nil {
		return err
	}
	d := l.domains[endpoint.Device()]
	if d == nil {
		if d, err = newDomain(l, endpoint); err != nil {
			return errors.Join(err, endpoint.Close())
		}
		l.domains[endpoint.Device()] = d
	}
	d.own(endpoint)
	l.addrs = append(l.addrs, bound.String())
	d.serving.Add(1)
	l.serving.Go(func() { l.serve(endpoint, d) })
	return nil
}

func (p *Provider) listenOnFreePort(addr netip.Addr) (verbs.Endpoint, netip.AddrPort, error) {
	first, last := int(p.FirstPort), int(p.LastPort)
	if first == 0 {
		first, last = DefaultFirstPort, DefaultLastPort
	}
	for number := first; number <= last; number++ {
		bound := netip.AddrPortFrom(addr, uint16(number))
		endpoint, err := p.bind(bound)
		if err == nil {
			if err = p.configure(endpoint); err == nil {
				err = endpoint.Listen(backlog)
			}
			if err == nil {
				return endpoint, bound, nil
			}
			err = errors.Join(err, endpoint.Close())
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil, bound, err
		}
	}
	return nil, netip.AddrPort{}, fmt.Errorf("ports %d to %d are all in use; widen rdma-ports", first, last)
}

func (l *listener) serve(endpoint verbs.Endpoint, d *domain) {
	removed := l.takeRequests(endpoint, d)
	d.serving.Done()
	if removed {
		for c := range d.snapshotConns() { // their own events may not have come yet
			c.fail(errRemoved)
		}
		// The kernel may wait for the device's resources before it lets it go.
		d.close()
		l.provider.letGo()
	}
}

func (l *listener) takeRequests(endpoint verbs.Endpoint, d *domain) (removed bool) {
	for {
		event, err := endpoint.Next()
		if err != nil && !d.ending.Load() {
			l.options.Log.Warn("no more RDMA connections can be taken", "cause", err)
		}
		if err != nil || event.Type == verbs.DeviceRemoval {
			return err == nil
		}
		if event.Lost != nil {
			l.options.Log.Warn("dropped an RDMA connection", "cause", event.Lost)
		}
		if event.Request == nil {
			continue
		}
		r := &request{listener: l, domain: d, endpoint: event.Request}
		r.terms, r.greeting, err = cutTerms(event.Data)
		if err = cmp.Or(err, checkMTU(r.endpoint)); err != nil {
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

// checkMTU refuses a path whose packets the port would drop. RoCE takes the dialling end's MTU
// unasked, so the connection would come about, and break at its first large message.
func checkMTU(request verbs.Endpoint) error {
	port, err := request.Port()
	if err == nil && port.PathMTU > port.MTU {
		err = fmt.Errorf("the source's RDMA MTU is %d, and the destination's only %d; give both interfaces the same MTU", port.PathMTU, port.MTU)
	}
	return err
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
	endpoint verbs.Endpoint
	terms    terms
	greeting []byte
}

func (r *request) Greeting() []byte      { return r.greeting }
func (r *request) Domain() fabric.Domain { return r.domain }

func (r *request) Reject(reason string) {
	_ = report(r.listener.options.Log, errors.Join(r.endpoint.Reject(rejectMark+reason), r.endpoint.Close()))
}

func (r *request) Accept(answer []byte) (fabric.Conn, error) {
	c := newConn(r.listener.provider, r.endpoint, r.listener.options)
	if err := r.domain.admit(c, func() error { return c.accept(r.terms.within(c.Options, c.provider.Pinnable()), answer) }); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *conn) accept(agreed terms, answer []byte) (err error) {
	if c.port, err = c.endpoint.Port(); err != nil {
		return err
	}
	if err := c.endpoint.SetAckTimeout(agreed.ackTimeout); err != nil {
		return err
	}
	if err := c.createQueues(slotsFor(fewSlots, fabric.MinMessage), slotsFor(agreed.slots, agreed.maxMessage)); err != nil {
		return err
	}
	if err := c.endpoint.Accept(agreed.append(answer)); err != nil {
		return err
	}
	if !c.limits.IWARP { // which has no such timer
		if err := c.queue.SetRNRTimer(rnrTimer); err != nil {
			c.Log.Warn("a page fault would stall this lane for long", "cause", err)
		}
	}
	c.maxMessage = fabric.MinMessage
	c.start()
	return nil
}
