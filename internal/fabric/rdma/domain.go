//go:build cgo

package rdma

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

var errRevoked = errors.New("remote access has been revoked")

// domain is one migration's protection domain on one device.
type domain struct {
	pd        *verbs.ProtectionDomain
	limits    fabric.Limits
	endpoints []*verbs.Endpoint // the listening ones, which keep the device open
	serving   sync.WaitGroup    // the goroutines that read them
	closing   sync.Once

	// Calls into the device hold use shared, so that they run in parallel and
	// closing waits for them.
	use sync.RWMutex

	mu      sync.Mutex // guards the fields below
	revoked bool
	conns   map[*conn]bool
	regions map[*region]bool
}

// Limits returns what the named device can do.
func Limits(name string) (limits fabric.Limits, err error) {
	err = fmt.Errorf("RDMA device %s cannot be opened; install its driver (ibverbs-providers) and load rdma_ucm", name)
	verbs.EachDevice(func(d verbs.Device) {
		if d.Name() == name {
			limits, err = limitsOf(d)
		}
	})
	return limits, err
}

func gidsByDevice() map[string][]netip.Addr {
	gids := map[string][]netip.Addr{}
	verbs.EachDevice(func(d verbs.Device) { gids[d.Name()] = d.Addresses() })
	return gids
}

func limitsOf(device verbs.Device) (fabric.Limits, error) {
	a, err := device.Query()
	return fabric.Limits{OnDemand: a.OnDemand, Regions: a.Regions, RegionSize: a.RegionSize}, err
}

func newDomain(device verbs.Device) (*domain, error) {
	limits, err := limitsOf(device)
	if err != nil {
		return nil, err
	}
	pd, err := device.NewProtectionDomain()
	return &domain{pd: pd, limits: limits, conns: map[*conn]bool{}, regions: map[*region]bool{}}, err
}

func (d *domain) own(e *verbs.Endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = append(d.endpoints, e)
}

func (d *domain) Limits() fabric.Limits { return d.limits }

// admit sets up a connection in the domain. If it cannot, it rejects and closes
// the connection, while the domain is still sure to be there.
func (d *domain) admit(c *conn, setUp func(*verbs.ProtectionDomain) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := errRevoked
	if !d.revoked {
		err = setUp(d.pd)
	}
	if err != nil {
		c.endpoint.Reject(rejectMark + err.Error())
		c.Close()
		return err
	}
	d.conns[c] = true
	c.forget = func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.conns, c)
	}
	return nil
}

// Revoke destroys the queue pairs: a key is of no use without one, however much
// memory it covers.
func (d *domain) Revoke() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.revoked = true
	var aborting sync.WaitGroup
	for c := range d.conns {
		aborting.Go(c.Abort)
	}
	aborting.Wait()
}

func (d *domain) close() {
	d.closing.Do(func() {
		d.Revoke()
		d.use.Lock()
		defer d.use.Unlock()
		for c := range d.snapshotConns() {
			c.freeDevice()
		}
		for r := range d.regions {
			_ = r.mr.Close() // the queue pairs are gone, so nothing can use it
		}
		d.regions = nil
		d.pd.Close()
		for _, e := range d.endpoints {
			e.Interrupt()
		}
		d.serving.Wait()
		for _, e := range d.endpoints {
			e.Close()
		}
		verbs.EachDevice(func(verbs.Device) {})
	})
}

func (d *domain) snapshotConns() map[*conn]bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.conns)
}

type region struct {
	domain *domain
	mr     *verbs.Region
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
	rights := verbs.RemoteWrite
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

func (r *region) Prefetch(offset, length int) {
	_ = r.whileRegistered(false, func() error {
		r.mr.Prefetch(uint64(offset), uint32(min(length, math.MaxInt32)))
		return nil
	})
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
	return f()
}
