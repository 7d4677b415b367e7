package nic

import (
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const page = 4096

type domain struct {
	host  *Host
	users int
}

// NewProtectionDomain implements verbs.Device.
func (h *Host) NewProtectionDomain() (verbs.ProtectionDomain, error) {
	h.state.Update(func() { h.usage.Held++ })
	return &domain{host: h}, nil
}

func (d *domain) Close() error {
	d.host.state.Lock()
	defer d.host.state.Unlock()
	if d.users > 0 {
		d.host.fault("a protection domain is closed with %d users", d.users)
		return syscall.EBUSY
	}
	d.host.usage.Held--
	return nil
}

type region struct {
	*domain
	key     uint32
	mem     []byte
	access  verbs.Access
	present map[uint64]bool // the pages of an on-demand region that take a write without a fault
}

func (r *region) isTarget() bool { return r.access&verbs.RemoteWrite == verbs.RemoteWrite }

// work takes a core for as long as it needs for so many bytes. Only regions that take WRITEs
// cost time: the others are made under locks, which would keep a bubble's clock from moving.
func (r *region) work(perGiB time.Duration, size int) {
	if h := r.host; h.Cores > 0 && r.isTarget() {
		h.cores <- struct{}{}
		time.Sleep(command + time.Duration(float64(perGiB)*float64(size)/(1<<30)))
		<-h.cores
	}
}

// makeKey takes the time of a command that no other may run beside, where the device needs one.
func (r *region) makeKey() {
	if h := r.host; h.Cores > 0 && r.isTarget() && h.SerialKeys && r.access&verbs.Relaxed != 0 {
		h.keys <- struct{}{}
		time.Sleep(command)
		<-h.keys
	}
}

func (h *Host) pinTime() time.Duration {
	if h.Holes {
		return pinHoles
	}
	return pinResident
}

func (d *domain) Register(mem []byte, access verbs.Access) (verbs.Region, error) {
	h, size := d.host, uint64(len(mem))
	r := &region{domain: d, mem: mem, access: access}
	if access&verbs.OnDemand != 0 {
		r.present = map[uint64]bool{}
	} else {
		r.work(h.pinTime(), len(mem))
		r.makeKey()
	}
	h.state.Lock()
	defer h.state.Unlock()
	var err error
	switch {
	case h.removed:
		err = syscall.EIO
	case r.present != nil && !h.OnDemand:
		err = syscall.EOPNOTSUPP
	case r.present != nil && size >= onDemandBelow, r.present == nil && h.PinnedBelow > 0 && size >= h.PinnedBelow:
		err = syscall.EINVAL
	case len(h.regions)+h.RegionsTaken >= h.Regions:
		err = h.NoRoom
	default:
		err = h.pin(r.pins())
	}
	if err != nil {
		return verbs.Region{}, err
	}
	h.lastKey++
	r.key, h.regions[h.lastKey] = h.lastKey, r
	d.users++
	u := &h.usage
	if u.Held++; r.isTarget() {
		u.targets += r.pins()
	}
	u.PeakRegions, u.PeakTargets = max(u.PeakRegions, len(h.regions)), max(u.PeakTargets, u.targets)
	u.Relaxed = u.Relaxed || access&verbs.Relaxed != 0
	return verbs.Region{Registration: r, Addr: verbs.Address(mem), Size: size, LocalKey: r.key, RemoteKey: r.key}, nil
}

func (r *region) pins() uint64 {
	if r.present != nil {
		return 0
	}
	return (uint64(len(r.mem)) + page - 1) / page * page
}

func (r *region) Prefetch(offset uint64, length uint32) error {
	if r.present == nil || offset+uint64(length) > uint64(len(r.mem)) {
		return syscall.EINVAL
	}
	r.work(r.host.pinTime(), int(length))
	r.host.state.Update(func() { r.touch(offset, uint64(length)) })
	return nil
}

// touch makes the pages of a range present, and says whether all were.
func (r *region) touch(offset, length uint64) (were bool) {
	were = true
	for at := offset / page; r.present != nil && at*page < offset+length; at++ {
		were, r.present[at] = were && r.present[at], true
	}
	return were
}

func (r *region) Close() error {
	h := r.host
	r.work(unpin, int(r.pins()))
	h.state.Lock()
	defer h.state.Unlock()
	if h.regions[r.key] != r {
		h.fault("a region is closed twice")
		return syscall.EINVAL
	}
	if !h.Leaky {
		delete(h.regions, r.key)
	}
	h.pinned -= r.pins()
	r.users--
	if h.usage.Held--; r.isTarget() {
		h.usage.targets -= r.pins()
	}
	return nil
}

// resolve returns the memory that a key gives to a queue pair, or nil.
func (q *queuePair) resolve(key uint32, addr, length uint64) (*region, []byte) {
	r := q.host.regions[key]
	if r == nil || r.domain != q.domain {
		return nil, nil
	}
	if offset := addr - verbs.Address(r.mem); offset <= uint64(len(r.mem)) && length <= uint64(len(r.mem))-offset {
		return r, r.mem[offset:][:length]
	}
	return nil, nil
}
