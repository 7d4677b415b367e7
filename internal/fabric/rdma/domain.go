package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

var errRevoked = errors.New("remote access has been revoked")

// domain is one migration's protection domain on one device.
type domain struct {
	options   fabric.Options
	provider  *Provider
	name      string
	device    verbs.Device
	pd        verbs.ProtectionDomain
	limits    fabric.Limits
	endpoints []verbs.Endpoint // the listening ones, which keep the device open
	serving   sync.WaitGroup   // the goroutines that read them
	closing   sync.Once
	ending    atomic.Bool
	// unfenced is why a connection may still be writing, if one may.
	unfenced atomic.Pointer[error]

	// Calls into the device hold use shared, so that they run in parallel and
	// closing waits for them.
	use sync.RWMutex

	mu      sync.Mutex // guards the fields below
	revoked bool
	conns   map[*conn]bool
	regions map[*region]bool
}

func newDomain(l *listener, e verbs.Endpoint) (*domain, error) {
	d := &domain{options: l.options, provider: l.provider, device: e.Device(), name: e.Device().Name(),
		conns: map[*conn]bool{}, regions: map[*region]bool{}}
	a, err := d.device.Query()
	if err != nil {
		return nil, err
	}
	port, err := e.Port()
	if err != nil {
		return nil, err
	}
	d.limits = fabric.Limits{OnDemand: a.OnDemand, Regions: a.Regions, RegionSize: a.RegionSize, Rate: port.Rate}
	d.pd, err = d.device.NewProtectionDomain()
	return d, err
}

func (d *domain) own(e verbs.Endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = append(d.endpoints, e)
}

func (d *domain) Limits() fabric.Limits {
	limits := d.limits
	limits.Pinnable = d.provider.Pinnable()
	return limits
}

// admit sets up a connection in the domain. If it cannot, it rejects and closes
// the connection, while the domain is still sure to be there.
func (d *domain) admit(c *conn, setUp func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := errRevoked
	if c.domain, c.pd = d, d.pd; !d.revoked {
		err = setUp()
	}
	if err != nil {
		_ = c.report(c.endpoint.Reject(rejectMark + err.Error()))
		c.freeDevice()
		c.unmap()
		return err
	}
	d.conns[c] = true
	return nil
}

func (d *domain) forget(c *conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.conns, c)
}

// Revoke fences the queue pairs: a key is of no use without one, however much memory it covers.
func (d *domain) Revoke() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.revoked = true
	var aborting sync.WaitGroup
	for c := range d.conns {
		aborting.Go(c.Abort)
	}
	aborting.Wait()
	if cause := d.unfenced.Load(); cause != nil {
		return fmt.Errorf("RDMA device %s does not end the peer's access: %w", d.name, *cause)
	}
	return nil
}

func (d *domain) close() {
	d.closing.Do(func() {
		_ = d.Revoke() // each connection has reported its own
		d.use.Lock()
		defer d.use.Unlock()
		for c := range d.snapshotConns() {
			c.freeDevice()
		}
		var err error
		for r := range d.regions { // there are any only if the device goes before the migration
			err = cmp.Or(r.mr.Close(), err)
		}
		d.regions = nil
		if err = errors.Join(err, d.pd.Close()); err != nil && !isGone(d.device) {
			_ = report(d.options.Log, err)
		}
		d.ending.Store(true)
		for _, e := range d.endpoints {
			e.Interrupt()
		}
		d.serving.Wait()
		for _, e := range d.endpoints {
			_ = report(d.options.Log, e.Close())
		}
	})
}

func (d *domain) snapshotConns() map[*conn]bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.conns)
}

type region struct {
	domain *domain
	mr     verbs.Region
}

func (d *domain) Register(mem []byte, access fabric.Access) (fabric.Region, error) {
	d.use.RLock()
	defer d.use.RUnlock()
	d.mu.Lock()
	revoked := d.revoked
	d.mu.Unlock()
	if revoked {
		return nil, fabric.ErrGone
	}
	rights := verbs.RemoteWrite | relaxed(d.options)
	if access == fabric.OnDemand {
		rights |= verbs.OnDemand
	}
	mr, err := d.pd.Register(mem, rights)
	if err != nil {
		return nil, err
	}
	r := &region{d, mr}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions[r] = true
	return r, nil
}

func (r *region) Key() uint32  { return r.mr.RemoteKey }
func (r *region) Addr() uint64 { return r.mr.Addr }

func (r *region) Prefetch(offset, length int) error {
	err := r.whileRegistered(false, func() error { return r.mr.Prefetch(uint64(offset), uint32(min(length, math.MaxInt32))) })
	if errors.Is(err, unix.EOPNOTSUPP) { // a software device takes its faults without a stall
		return nil
	}
	return err
}

func (r *region) Close() error { return r.whileRegistered(true, r.mr.Close) }

// whileRegistered calls f unless the region has gone, by itself or with its domain.
func (r *region) whileRegistered(last bool, f func() error) error {
	d := r.domain
	d.use.RLock()
	defer d.use.RUnlock()
	d.mu.Lock()
	registered := d.regions[r]
	if last {
		delete(d.regions, r)
	}
	d.mu.Unlock()
	if !registered {
		return nil
	}
	if err := f(); err != nil && !isGone(d.device) {
		return err
	}
	return nil
}
