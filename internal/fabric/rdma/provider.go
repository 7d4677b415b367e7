// Package rdma is the fabric on real verbs: InfiniBand, RoCE and iWARP.
package rdma

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const sysfs = "/sys/class/infiniband"

// The ports to listen on when none are configured.
const DefaultFirstPort, DefaultLastPort = 49301, 49555

// Provider is a fabric.Provider. The zero value leaves all choices to the system.
type Provider struct {
	// Devices and Addresses pin the local ends. Each one makes a link.
	Devices   []string
	Addresses []netip.Addr
	// FirstPort and LastPort bound the listeners' ports. 0 means the default ones.
	FirstPort, LastPort uint16
	TypeOfService       uint8
	// Completion is "event", "poll", or anything else for a choice by CPU count.
	Completion string
}

// Device describes an RDMA device of this host.
type Device struct {
	Name      string
	Active    bool // some port is up
	Addresses []netip.Addr
}

// Devices lists this host's RDMA devices.
func Devices() []Device {
	entries, _ := os.ReadDir(sysfs)
	if len(entries) == 0 {
		return nil
	}
	own, gids := hostAddresses(), gidsByDevice()
	var devices []Device
	for _, entry := range entries {
		d := Device{Name: entry.Name()}
		d.Active = slices.ContainsFunc(readPorts(d.Name, "state"), func(state string) bool {
			return strings.HasSuffix(state, " ACTIVE")
		})
		interfaces := interfacesOf(d.Name)
		for _, a := range own {
			if slices.Contains(gids[d.Name], a.Addr) || slices.Contains(interfaces, a.link) {
				d.Addresses = append(d.Addresses, a.Addr)
			}
		}
		devices = append(devices, d)
	}
	return devices
}

// readPorts returns a file's text for each of a device's ports.
func readPorts(device, file string) (values []string) {
	ports, _ := os.ReadDir(filepath.Join(sysfs, device, "ports"))
	for _, port := range ports {
		if text, err := os.ReadFile(filepath.Join(sysfs, device, "ports", port.Name(), file)); err == nil {
			values = append(values, strings.TrimSpace(string(text)))
		}
	}
	return values
}

// interfacesOf finds a device's network interfaces: those of its ports, and for
// InfiniBand those on the same card. RoCE's VLANs and bonds show only in its GIDs.
func interfacesOf(device string) []string {
	names := readPorts(device, "gid_attrs/ndevs/0")
	siblings, _ := os.ReadDir(filepath.Join(sysfs, device, "device/net"))
	for _, sibling := range siblings {
		names = append(names, sibling.Name())
	}
	return names
}

type hostAddress struct {
	netip.Addr
	link string
}

func hostAddresses() (found []hostAddress) {
	links, _ := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs()
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
				found = append(found, hostAddress{prefix.Addr(), link.Name})
			}
		}
	}
	return found
}

// Usable says why this host cannot use RDMA as configured, or returns nil.
func (p *Provider) Usable() error {
	_, err := p.choose(Devices(), netip.Addr{})
	return err
}

// pinned returns the addresses that the configuration asks for. Of a device's,
// it takes the one most like near.
func (p *Provider) pinned(devices []Device, near netip.Addr) ([]netip.Addr, error) {
	chosen := slices.Clone(p.Addresses)
	for _, name := range p.Devices {
		i := slices.IndexFunc(devices, func(d Device) bool { return d.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no RDMA device %q; `rdma link` lists them", name)
		}
		own := devices[i].Addresses
		if len(own) == 0 {
			return nil, fmt.Errorf("RDMA device %s has no IP address; give its interface one", name)
		}
		if !slices.ContainsFunc(own, func(a netip.Addr) bool { return slices.Contains(chosen, a) }) {
			chosen = append(chosen, closest(own, near))
		}
	}
	return chosen, nil
}

func closest(addrs []netip.Addr, near netip.Addr) netip.Addr {
	if slices.Contains(addrs, near) {
		return near
	}
	return addrs[max(0, slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is4() == near.Is4() }))]
}

// choose returns the local addresses to use: the configured ones, or near if a
// device has it, or one of the first active device.
func (p *Provider) choose(devices []Device, near netip.Addr) ([]netip.Addr, error) {
	if errNotBuilt != nil {
		return nil, errNotBuilt
	}
	if len(devices) == 0 {
		return nil, errors.New("no RDMA device")
	}
	if chosen, err := p.pinned(devices, near); err != nil || len(chosen) > 0 {
		return chosen, err
	}
	var all []netip.Addr
	for _, d := range devices {
		if d.Active {
			all = append(all, d.Addresses...)
		}
	}
	if len(all) == 0 {
		return nil, errors.New("no RDMA device has an active port with an IP address")
	}
	return []netip.Addr{closest(all, near)}, nil
}
