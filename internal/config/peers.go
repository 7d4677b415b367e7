package config

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// Peer is a host of the cluster, which may be this one.
type Peer struct {
	Name    string
	Address string
	// LibvirtURI is how this host's libvirt reaches the peer's, or "".
	LibvirtURI string
}

// Host returns the host of the peer's address.
func (p Peer) Host() string {
	host, _, _ := net.SplitHostPort(p.Address)
	return host
}

// Port returns the port of the peer's address.
func (p Peer) Port() string {
	_, port, _ := net.SplitHostPort(p.Address)
	return port
}

// Libvirt returns the URI of the peer's libvirt.
func (p Peer) Libvirt() string { return cmp.Or(p.LibvirtURI, URI("qemu+ssh", p.Host(), "/system")) }

// URI takes a host that may be an IPv6 address.
func URI(scheme, host, path string) string {
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	return (&url.URL{Scheme: scheme, Host: host, Path: path}).String()
}

// Resolve returns the IP addresses of the peer's host, or none if DNS does not tell them soon.
func (p Peer) Resolve(ctx context.Context) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if addr, err := parseIP(p.Host()); err == nil {
		return []netip.Addr{addr}
	}
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", p.Host())
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs
}

// parseName checks a host's name, which becomes that of a folder.
func parseName(text string) (string, error) {
	if addr, err := parseIP(text); err == nil {
		return addr.String(), nil
	}
	if !hostPattern.MatchString(text) {
		return "", fmt.Errorf("%q is not a name of letters, digits, dots and hyphens", text)
	}
	if strings.HasSuffix(text, ".sock") {
		return "", fmt.Errorf("%q ends in .sock, which is kept for the daemon's own sockets", text)
	}
	return text, nil
}

func addPeerText(c *Config, text string) error {
	name, address, _ := strings.Cut(text, "=")
	return addPeer(c, Peer{Name: strings.TrimSpace(name), Address: strings.TrimSpace(address)})
}

func addPeer(c *Config, p Peer) (err error) {
	if p.Name == "" {
		return errors.New("a peer has no name; give each one as NAME, as NAME=HOST:PORT, or with the key name")
	}
	if address, err := parseAddress(p.Name); err == nil && p.Address == "" { // its host is its name
		p.Address = address
		p.Name = p.Host()
	}
	if p.Name, err = parseName(p.Name); err != nil {
		return err
	}
	if slices.ContainsFunc(c.Peers, func(other Peer) bool { return strings.EqualFold(other.Name, p.Name) }) {
		return fmt.Errorf("peer %q is listed twice; remove one, or name them apart as NAME=HOST:PORT", p.Name)
	}
	if p.Address, err = parseAddress(cmp.Or(p.Address, p.Name)); err != nil {
		return fmt.Errorf("address of %s: %w", p.Name, err)
	}
	c.Peers = append(c.Peers, p)
	return nil
}

func sameHost(a, b string) bool {
	return strings.EqualFold(strings.TrimSuffix(a, "."), strings.TrimSuffix(b, "."))
}

// shortName returns a host's name without its domain. An IP address has no short form.
func shortName(host string) string {
	if _, err := parseIP(host); err == nil {
		return host
	}
	short, _, _ := strings.Cut(host, ".")
	return short
}

// alike says whether one name is the other without its domain.
func alike(a, b string) bool { return sameHost(shortName(a), b) || sameHost(a, shortName(b)) }

// domainOf returns what follows a host's short name, with its dot, or "".
func domainOf(host string) string {
	return strings.TrimPrefix(strings.TrimSuffix(host, "."), shortName(host))
}

// IsNamedBy says whether a certificate is this peer's: whether it has the peer's name or the host of its
// address, with or without the domain. Where the peer's entry gives a domain, no other domain counts.
// DNS is not asked, since its answers are not authenticated.
func (p Peer) IsNamedBy(cert *x509.Certificate) bool {
	domain := cmp.Or(domainOf(p.Name), domainOf(p.Host()))
	for _, listed := range []string{p.Name, p.Host()} {
		if listed == "" {
			continue
		}
		if _, notIP := parseIP(listed); notIP != nil && domainOf(listed) == "" {
			listed = shortName(listed) + domain
		}
		isAlike := func(name string) bool { return alike(listed, name) }
		if certs.IsFor(cert, listed) || slices.ContainsFunc(certs.Names(cert), isAlike) {
			return true
		}
	}
	return false
}

// PeersNamed returns the peer that has a name. Failing that, it returns those whose address has that
// host, or else those whose name is the same with or without its domain.
func PeersNamed(peers []Peer, name string) []Peer {
	for _, matches := range []func(Peer) bool{
		func(p Peer) bool { return sameHost(p.Name, name) },
		func(p Peer) bool { return sameHost(p.Host(), strings.Trim(name, "[]")) },
		func(p Peer) bool { return alike(p.Name, name) },
	} {
		if found := slices.DeleteFunc(slices.Clone(peers), func(p Peer) bool { return !matches(p) }); len(found) > 0 {
			return found
		}
	}
	return nil
}

// PeerNamed returns the one configured peer that [PeersNamed] finds.
func (c *Config) PeerNamed(name string) (Peer, error) {
	switch found := PeersNamed(c.Peers, name); {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return Peer{}, Errorf("%q may be the peer %q or %q; give the whole name", name, found[0].Name, found[1].Name)
	}
	var others []string
	for _, p := range c.Cluster(context.Background()).Others {
		others = append(others, p.Name)
	}
	if len(others) == 0 {
		return Peer{}, Errorf("there is no peer %q, since no other host is configured; add it to peers in %s", name, cmp.Or(c.File, DefaultFile))
	}
	return Peer{}, Errorf("there is no peer %q; did you mean %q?", name, Nearest(name, others))
}

// PeerAddress returns the HOST:PORT that the key peer stands for. Only a peer's own name
// stands for its address: any other host is dialled as it is given.
func (c *Config) PeerAddress() (string, error) {
	if i := slices.IndexFunc(c.Peers, func(p Peer) bool { return sameHost(p.Name, c.Peer) }); i >= 0 {
		return c.Peers[i].Address, nil
	}
	address, err := parseAddress(c.Peer)
	if err != nil {
		return "", Errorf("--peer: %w", err)
	}
	return address, nil
}

// Cluster is the peers, told apart from this host: one list may serve all hosts.
type Cluster struct {
	// OwnNames are the ways in which peers may spell this host. The first is its name.
	OwnNames []string
	Others   []Peer
}

// Cluster finds this host among the peers, which may take DNS.
func (c *Config) Cluster(ctx context.Context) Cluster {
	own := make([]bool, len(c.Peers))
	var lookups sync.WaitGroup
	for i, p := range c.Peers {
		lookups.Go(func() { own[i] = c.IsSelf(ctx, p) })
	}
	lookups.Wait()
	cluster := Cluster{OwnNames: []string{c.Name}}
	for i, p := range c.Peers {
		if !own[i] {
			cluster.Others = append(cluster.Others, p)
		} else if p.Name != c.Name {
			cluster.OwnNames = append(cluster.OwnNames, p.Name)
		}
	}
	return cluster
}

// IsSelf says whether a peer is this host.
func (c *Config) IsSelf(ctx context.Context, p Peer) bool {
	if sameHost(p.Name, c.Name) {
		return true
	}
	addrs := p.Resolve(ctx)
	local := slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return !proc.IsLocal(addr) })
	// A host of another domain may have the same short name. At boot, DNS may not be up yet.
	if alike(p.Name, c.Name) && (len(local) > 0 || len(addrs) == 0) {
		return true
	}
	// Otherwise the address must lead to this very daemon, since another may run beside it.
	listen := Peer{Address: c.Listen}
	if len(local) == 0 || p.Port() != listen.Port() {
		return false
	}
	return listen.Host() == "" || slices.ContainsFunc(listen.Resolve(ctx), func(addr netip.Addr) bool {
		return addr.IsUnspecified() || slices.Contains(local, addr)
	})
}
