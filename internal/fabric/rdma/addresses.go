package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// Device is an RDMA device of this host.
type Device struct {
	Name      string
	Addresses []Address
}

// Address is an address of the host, and the port that has it.
type Address struct {
	netip.Prefix
	Port verbs.Port
}

// List returns the host's devices. Only the kernel knows which port an address belongs to, on
// a VLAN, a bridge or a bond too, and it tells when an endpoint binds to it. That opens no
// device without an address, such as a guest's virtual function.
func (p *Provider) List() (devices []Device, err error) {
	names, err := p.library().Names()
	if len(names) == 0 {
		return nil, err
	}
	for _, name := range names {
		devices = append(devices, Device{Name: name})
	}
	prefixes, err := p.library().Addresses()
	for _, prefix := range prefixes {
		if !prefix.Addr().IsGlobalUnicast() {
			continue
		}
		failure := p.whileBound(prefix.Addr(), func(e verbs.Endpoint) error {
			port, err := e.Port()
			if i := slices.Index(names, e.Device().Name()); i >= 0 && err == nil {
				devices[i].Addresses = append(devices[i].Addresses, Address{prefix, port})
			}
			return err
		})
		if !errors.Is(failure, errNoDevice) {
			err = cmp.Or(err, failure)
		}
	}
	return devices, err
}

var errNoDevice = errors.New("no RDMA device has that address")

// bind returns a new endpoint on the device that has an address.
func (p *Provider) bind(addr netip.AddrPort) (verbs.Endpoint, error) {
	e, err := p.library().NewEndpoint()
	if err != nil {
		return nil, fmt.Errorf("%w; install the device's driver (ibverbs-providers) and load rdma_ucm", err)
	}
	err = e.Bind(addr)
	if err == nil && e.Device() == nil || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) {
		err = errNoDevice
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

func (p *Provider) whileBound(addr netip.Addr, use func(verbs.Endpoint) error) error {
	e, err := p.bind(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return err
	}
	return errors.Join(use(e), e.Close())
}

// Usable says why this host cannot use RDMA as configured, or returns nil.
func (p *Provider) Usable() error {
	_, err := p.choose(netip.Addr{}, nil)
	return err
}

// unbound stands among a source's addresses if its operator has named no device and no address.
// Such a source dials by its routing table, as it has for the session.
var unbound = netip.IPv4Unspecified()

// Locals implements fabric.Provider.
func (p *Provider) Locals() (locals []netip.Addr) {
	if len(p.Addresses) > 0 {
		return p.Addresses
	}
	devices, _ := p.List() // Links reports that
	for _, d := range devices {
		for _, a := range d.Addresses {
			if a.Port.Active && (len(p.Devices) == 0 || slices.Contains(p.Devices, d.Name)) {
				locals = append(locals, a.Addr())
			}
		}
	}
	if len(p.Devices) == 0 && len(locals) > 0 {
		return slices.Insert(locals, 0, unbound)
	}
	return locals
}

// choose returns the local addresses to use: the configured ones, or else the best of all.
func (p *Provider) choose(near netip.Addr, peers []netip.Addr) ([]netip.Addr, error) {
	devices, failure := p.List()
	if len(devices) == 0 {
		return nil, cmp.Or(failure, errors.New("no RDMA device"))
	}
	chosen := slices.Clone(p.Addresses)
	for _, name := range p.Devices {
		i := slices.IndexFunc(devices, func(d Device) bool { return d.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no RDMA device %q; `rdma link` lists them", name)
		}
		own := devices[i].Addresses
		if len(own) == 0 {
			return nil, cmp.Or(failure, fmt.Errorf("RDMA device %s has no IP address; give its interface one", name))
		}
		if !slices.ContainsFunc(own, func(a Address) bool { return slices.Contains(chosen, a.Addr()) }) {
			chosen = append(chosen, p.best(own, near, peers).Addr())
		}
	}
	if len(chosen) > 0 {
		return chosen, nil
	}
	var all []Address
	for _, d := range devices {
		all = append(all, d.Addresses...)
	}
	if len(all) > 0 {
		a := p.best(all, near, peers)
		if a.Port.Active {
			return []netip.Addr{a.Addr()}, nil
		}
		if a.Addr() == near {
			return nil, fmt.Errorf("the RDMA port of %v is not active; see `rdma link`, or name another network in device or rdma-address", near)
		}
	}
	return nil, cmp.Or(failure, errors.New("no RDMA device has an active port with an IP address"))
}

// best returns the first of the addresses that are most likely to reach one of the peers.
//
// The address at which an unbound source has reached this host is the operator's choice of
// network. If that is among own, it is taken even where it cannot work: the migration then
// stays on that network over TCP, and does not move to another.
func (p *Provider) best(own []Address, near netip.Addr, peers []netip.Addr) Address {
	dialled := slices.IndexFunc(own, func(a Address) bool { return a.Addr() == near })
	if dialled >= 0 && slices.Contains(peers, unbound) {
		return own[dialled]
	}
	peers = slices.DeleteFunc(slices.Clone(peers), netip.Addr.IsUnspecified)
	var routed []netip.Addr
	for _, peer := range peers {
		routed = append(routed, p.library().Source(peer))
	}
	rank := func(a Address) (rank int) {
		for _, virtue := range []bool{ // the weightiest first
			a.Port.Active,
			slices.ContainsFunc(peers, a.Contains) || slices.Contains(routed, a.Addr()),
			slices.ContainsFunc(peers, func(peer netip.Addr) bool { return peer.Is4() == a.Addr().Is4() }),
			a.Addr() == near,
			slices.Contains(routed, a.Addr()),
			a.Addr().Is4() == near.Is4(),
		} {
			if rank *= 2; virtue {
				rank++
			}
		}
		return rank
	}
	return slices.MaxFunc(own, func(a, b Address) int { return rank(a) - rank(b) })
}
