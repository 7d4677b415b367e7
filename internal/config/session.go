package config

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

func (c *Config) session() session.Config {
	return session.Config{
		Host: c.Name, Transport: c.Transport, RequireEncryption: c.RequireEncryption,
		ResumeTimeout: c.ResumeTimeout, ResumeTimeoutIsDefault: c.ResumeTimeoutIsDefault,
		Verify: c.Verify, Pinning: c.Pinning, RDMA: &c.RDMA, TypeOfService: c.RDMA.TypeOfService,
		StrictOrdering: c.StrictOrdering, MaxWindow: c.MaxWindow,
		Compress: c.Compress, DeltaMemory: c.DeltaMemory, Shared: lane.NewShared(c.MaxBandwidth),
	}
}

// Libvirt returns this host's libvirt.
func (c *Config) Libvirt() virt.Host {
	return virt.Host{Socket: c.LibvirtSocket, RunDir: c.LibvirtRunDir}
}

// identity loads one role's certificate, or returns nil without authentication.
func (c *Config) identity(role certs.Role) (*certs.Identity, error) {
	switch {
	case c.Insecure && c.RequireEncryption:
		return nil, Errorf("require-encryption needs certificates, so it cannot go with insecure; remove one of the two")
	case c.Insecure && len(c.AllowedPeers) > 0:
		return nil, Errorf("allowed-peers needs certificates, so it cannot go with insecure; remove one of the two")
	case c.Insecure:
		return nil, nil
	}
	identity, err := c.Certificate(role)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, Error{advice.With(fmt.Errorf("no certificates: %w", err),
			"make them with `qrdma-proxy certs HOST...` and pass --tls-dir, or pass --insecure on a network that you trust")}
	} else if err != nil {
		return nil, Error{err}
	}
	return identity, nil
}

// Server returns the settings for taking migrations.
func (c *Config) Server() (session.Config, error) {
	s := c.session()
	identity, err := c.identity(certs.Server)
	if identity != nil {
		s.TLS = identity.ServerConfig()
	}
	if allowed := c.AllowedPeers; len(allowed) > 0 && !slices.Contains(allowed, "*") {
		s.Authorize = func(peer *x509.Certificate) error { return certs.Allow(peer, allowed) }
	}
	return s, err
}

// DaemonServer is [Config.Server] for serve, where allowed-peers defaults to the hosts in peers.
func (c *Config) DaemonServer() (session.Config, error) {
	s, err := c.Server()
	if !c.Insecure && len(c.AllowedPeers) == 0 && len(c.Peers) > 0 {
		s.Authorize = c.allowListedPeer
	}
	return s, err
}

func (c *Config) allowListedPeer(cert *x509.Certificate) error {
	if slices.ContainsFunc(c.Peers, func(p Peer) bool { return p.IsNamedBy(cert) }) {
		return nil
	}
	return advice.With(fmt.Errorf("the source's certificate is for %q, which is not among the peers of %s", certs.Names(cert), c.Name),
		"add the host by one of those names to peers in %s on %s, and reload", cmp.Or(c.File, DefaultFile), c.Name)
}

// Client returns what gives the settings for sending to a HOST:PORT.
func (c *Config) Client() (func(address string) session.Config, error) {
	identity, err := c.identity(certs.Client)
	return func(address string) session.Config {
		s := c.session()
		peer := Peer{Address: address}
		if i := slices.IndexFunc(c.Peers, func(p Peer) bool { return p.Address == address }); i >= 0 {
			peer = c.Peers[i]
		}
		if identity != nil {
			s.TLS, s.CheckOwn = identity.ClientConfig(c.CertifiedAs(peer)), identity.Check
		}
		return s
	}, err
}
