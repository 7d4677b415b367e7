package simulation

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// watchedFabric is the link's fabric as the proxies see it. It counts the regions
// that are registered, and tells the link which lane each connection carries.
type watchedFabric struct {
	fabric.Provider
	link *link
}

func (f watchedFabric) Listen(addr netip.Addr, peers []netip.Addr, options fabric.Options) (fabric.Listener, error) {
	listener, err := f.Provider.Listen(addr, peers, options)
	return watchedListener{listener, &f.link.regions}, err
}

type watchedListener struct {
	fabric.Listener
	regions *atomic.Int64
}

func (l watchedListener) Accept() (fabric.Request, error) {
	request, err := l.Listener.Accept()
	return watchedRequest{request, l.regions}, err
}

type watchedRequest struct {
	fabric.Request
	regions *atomic.Int64
}

func (r watchedRequest) Domain() fabric.Domain { return watchedDomain{r.Request.Domain(), r.regions} }

type watchedDomain struct {
	fabric.Domain
	regions *atomic.Int64
}

// Register counts a region until it is closed. To revoke it is not enough, since its pages
// stay pinned.
func (d watchedDomain) Register(memory []byte, access fabric.Access) (fabric.Region, error) {
	region, err := d.Domain.Register(memory, access)
	if err != nil {
		return nil, err
	}
	d.regions.Add(1)
	return &watchedRegion{region, sync.OnceFunc(func() { d.regions.Add(-1) })}, nil
}

type watchedRegion struct {
	fabric.Region
	uncount func()
}

func (r *watchedRegion) Close() error {
	defer r.uncount()
	return r.Region.Close()
}

func (f watchedFabric) Links(addrs []string, options fabric.Options) ([]fabric.Link, error) {
	paths, err := f.Provider.Links(addrs, options)
	for i, path := range paths {
		paths[i] = watchedPath{path, f.link}
	}
	return paths, err
}

type watchedPath struct {
	fabric.Link
	link *link
}

func (p watchedPath) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	conn, answer, err := p.Link.Dial(ctx, greeting)
	if err != nil {
		return nil, nil, err
	}
	join, _ := rdmaproto.ParseJoin(greeting)
	p.link.pool.join(join, conn.Abort)
	watched := watchedConn{conn, p.link, join}
	if card, ok := conn.(fabric.Card); ok {
		return watchedCard{watched, card}, answer, nil
	}
	return watched, answer, nil
}

type watchedCard struct {
	watchedConn
	fabric.Card
}

type watchedConn struct {
	fabric.Conn
	link *link
	join rdmaproto.Join
}

func (c watchedConn) Post(writes []fabric.Write, message [][]byte) error {
	size := fabric.Size(message)
	for _, w := range writes {
		size += fabric.Size(w.Data)
	}
	if c.link.pool.carry(c.join, size); c.link.nic != nil { // the in-memory fabric tells that itself
		c.link.carried()
	}
	return c.Conn.Post(writes, message)
}
