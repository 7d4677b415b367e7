package rdma

import (
	"errors"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// exposures has a protection domain for each device from which one migration dials. Its connections
// share that, so memory that any of them may write from is pinned once. It takes no writes.
type exposures struct {
	mu       sync.Mutex // guards byDevice and each exposure, also while memory is registered
	byDevice map[verbs.Device]*exposure
}

type exposure struct {
	pd      verbs.ProtectionDomain
	regions map[uint64]verbs.Region // by address
	users   int
}

// join returns a device's protection domain, which lasts until the last leave.
func (x *exposures) join(device verbs.Device) (verbs.ProtectionDomain, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.byDevice[device] == nil {
		pd, err := device.NewProtectionDomain()
		if err != nil {
			return nil, err
		}
		x.byDevice[device] = &exposure{pd: pd, regions: map[uint64]verbs.Region{}}
	}
	x.byDevice[device].users++
	return x.byDevice[device].pd, nil
}

// expose returns the region of mem on a device, for which it calls register the first time.
func (x *exposures) expose(device verbs.Device, mem []byte, register func() (verbs.Region, error)) (region verbs.Region, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	regions := x.byDevice[device].regions
	region, known := regions[verbs.Address(mem)]
	if known {
		return region, nil
	}
	if region, err = register(); err == nil {
		regions[verbs.Address(mem)] = region
	}
	return region, err
}

// leave frees the domain with its last user, so that the kernel can take a removed device away.
func (x *exposures) leave(device verbs.Device) (err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	e := x.byDevice[device]
	if e.users--; e.users > 0 {
		return nil
	}
	delete(x.byDevice, device)
	for _, region := range e.regions {
		err = errors.Join(err, region.Close())
	}
	return errors.Join(err, e.pd.Close())
}
