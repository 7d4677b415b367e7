package doctor

import (
	"fmt"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// Device is an RDMA device of this host. The JSON names are a promise to users.
type Device struct {
	Name     string `json:"name"`
	Firmware string `json:"firmware,omitempty"`
	IWARP    bool   `json:"iwarp"`
	OnDemand bool   `json:"on_demand_paging"`
	Segments int    `json:"max_segments"`
	Regions  int    `json:"max_regions"`
	// Addresses are those of its active ports, and MTU is the last of these ports'.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	MTU       int          `json:"mtu,omitempty"`

	down bool // it has an address on a port that is not active
	err  error
}

func listDevices(c *config.Config) (devices []Device, err error) {
	listed, err := c.RDMA.List()
	for _, l := range listed {
		a, err := c.RDMA.Attributes(l.Name)
		d := Device{Name: l.Name, Firmware: a.Firmware, IWARP: a.IWARP, OnDemand: a.OnDemand, Segments: a.Segments, Regions: a.Regions, err: err}
		for _, address := range l.Addresses {
			if d.down = d.down || !address.Port.Active; address.Port.Active {
				d.Addresses, d.MTU = append(d.Addresses, address.Addr()), address.Port.MTU
			}
		}
		devices = append(devices, d)
	}
	return devices, err
}

func (f *Findings) devices(c *config.Config) {
	if c.Transport == session.TCP {
		f.ok("rdma", "not used: the transport is tcp")
		return
	}
	devices, _ := listDevices(c) // Usable gives that, where it matters
	for _, d := range devices {
		switch check := "device " + d.Name; {
		case d.err != nil:
			f.add(check, Warn, d.err, "install rdma-core's providers, and run `modprobe rdma_ucm`")
		case len(d.Addresses) == 0 && d.down:
			f.add(check, Warn, "no port is active", "check the cable and `rdma link`; InfiniBand needs a subnet manager")
		case len(d.Addresses) == 0:
			f.add(check, Warn, "it has no IP address", "give its network interface one, and bring that up; on InfiniBand, that is IPoIB")
		case c.RequireEncryption: // no guest memory is registered, so on-demand paging makes no difference
			f.ok(check, "port active at %v", d.Addresses)
		case !d.OnDemand:
			f.ok(check, "port active at %v; no on-demand paging, so memory that cannot be pinned is staged", d.Addresses)
		default:
			f.ok(check, "port active at %v; on-demand paging", d.Addresses)
		}
	}
	const remedy = "see `rdma link`, and the keys device and rdma-address; or set transport: tcp"
	if err := c.RDMA.Usable(); err != nil && c.Transport == session.RDMA {
		f.add("rdma", Fail, err, remedy)
	} else if err != nil {
		f.add("rdma", Warn, fmt.Sprintf("%v, so migrations use TCP", err), remedy)
	}
}
