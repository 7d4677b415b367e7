package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const resolveTimeout = 2 * time.Second

type link struct {
	provider  *Provider
	local     netip.Addr // invalid leaves the choice to the routing table
	peer      netip.AddrPort
	options   fabric.Options
	exposures *exposures
}

// Links implements fabric.Provider. It pairs local and remote addresses in order.
func (p *Provider) Links(addrs []string, options fabric.Options) ([]fabric.Link, error) {
	var links []fabric.Link
	shared := &exposures{byDevice: map[verbs.Device]*exposure{}}
	for i := range max(len(addrs), len(p.Addresses), len(p.Devices)) {
		peer, err := netip.ParseAddrPort(addrs[i%len(addrs)])
		if err != nil {
			return nil, fmt.Errorf("the peer's RDMA address: %w", err)
		}
		locals, err := p.choose(peer.Addr(), []netip.Addr{peer.Addr()})
		if err != nil {
			return nil, err
		}
		k := &link{provider: p, peer: peer, options: options, exposures: shared}
		if len(p.Addresses)+len(p.Devices) > 0 {
			k.local = locals[i%len(locals)]
		}
		links = append(links, k)
	}
	return links, nil
}

func (k *link) String() string {
	if k.local.IsValid() {
		return fmt.Sprintf("RDMA from %v to %v", k.local, k.peer)
	}
	return fmt.Sprintf("RDMA to %v", k.peer)
}

func (k *link) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	endpoint, err := k.provider.library().NewEndpoint()
	if err != nil {
		return nil, nil, err
	}
	c := newConn(k.provider, endpoint, k.options)
	stop := context.AfterFunc(ctx, endpoint.Interrupt)
	answer, err := k.connect(c, greeting)
	if !stop() {
		if err = context.Cause(ctx); errors.Is(err, context.DeadlineExceeded) {
			err = errors.New("timed out connecting")
		}
		if c.limits.IWARP { // the kernel holds up the closing until the device gives the dial up, after minutes
			c.unpin()
			c.unmap()
			go c.Close()
			return nil, nil, err
		}
	}
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	c.start()
	return c, answer, nil
}

func (k *link) connect(c *conn, greeting []byte) ([]byte, error) {
	e := c.endpoint
	if err := k.provider.configure(e); err != nil {
		return nil, err
	}
	if err := e.SetAckTimeout(ackTimeout(c.RoundTrip)); err != nil {
		return nil, err
	}
	if _, err := expect(e, verbs.AddrResolved, e.ResolveAddr(k.local, k.peer, resolveTimeout)); err != nil {
		return nil, err
	}
	if _, err := expect(e, verbs.RouteResolved, e.ResolveRoute(resolveTimeout)); err != nil {
		return nil, err
	}
	var err error
	if c.port, err = e.Port(); err != nil {
		return nil, err
	}
	if c.pd, err = k.exposures.join(e.Device()); err != nil {
		return nil, err
	}
	c.exposures = k.exposures
	requested := termsFor(c.Options, c.port.Rate, k.provider.Pinnable())
	if err := c.createQueues(slotsFor(requested.slots, requested.maxMessage), slotsFor(fewSlots, fabric.MinMessage)); err != nil {
		return nil, err
	}
	data, err := expect(e, verbs.Established, e.Connect(requested.append(greeting)))
	if err != nil {
		return nil, err
	}
	agreed, answer, err := cutTerms(data)
	if err != nil {
		return nil, err
	}
	c.out.count = min(requested.slots, agreed.slots)
	c.maxMessage = min(requested.maxMessage, agreed.maxMessage)
	// On iWARP the dialling end must send first. So it starts with credits, and
	// the other end gets its own in that first message.
	c.credits, c.unannounced = c.out.count, fewSlots
	return answer, nil
}

func (p *Provider) configure(e verbs.Endpoint) error {
	if p.TypeOfService == 0 {
		return nil
	}
	return e.SetTypeOfService(p.TypeOfService)
}

// expect waits for the event that should follow a call, and returns its data.
func expect(e verbs.Endpoint, want verbs.EventType, callErr error) ([]byte, error) {
	if callErr != nil {
		return nil, callErr
	}
	event, err := e.Next()
	if err == nil && event.Type != want {
		err = explain(event)
	}
	return event.Data, err
}
