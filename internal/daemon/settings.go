package daemon

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// settings are what a reload replaces. A migration keeps those that it began with.
type settings struct {
	*config.Config
	config.Cluster
	server session.Config
	client func(address string) session.Config
	// identity is that of client, and nil without certificates.
	identity *certs.Identity
	// expiries has, for each role, when peers will stop taking the certificate that is loaded.
	expiries map[certs.Role]time.Time
	owner    owner
}

// newSettings takes what all migrations share, whichever settings they began with.
func newSettings(c *config.Config, shared *lane.Shared) (s *settings, err error) {
	s = &settings{Config: c, Cluster: c.Cluster(context.Background())}
	if s.server, err = c.DaemonServer(); err != nil {
		return nil, err
	}
	s.server.Shared, s.server.Aliases = shared, s.OwnNames[1:]
	client, err := c.Client()
	if err != nil {
		return nil, err
	}
	s.client = func(address string) session.Config {
		config := client(address)
		config.Shared = shared
		return config
	}
	if !c.Insecure {
		if err := s.loadCertificates(); err != nil {
			return nil, err
		}
	}
	s.owner, err = lookUpOwner(c.SocketOwner, c.QEMUUser())
	return s, err
}

func (s *settings) loadCertificates() error {
	server, err := s.Certificate(certs.Server)
	if err != nil {
		return err
	}
	if s.identity, err = s.Certificate(certs.Client); err != nil {
		return err
	}
	s.expiries = map[certs.Role]time.Time{certs.Server: server.Expiry(), certs.Client: s.identity.Expiry()}
	return nil
}

func (s *settings) peer(name string) (config.Peer, bool) {
	if i := slices.IndexFunc(s.Others, func(p config.Peer) bool { return p.Name == name }); i >= 0 {
		return s.Others[i], true
	}
	return config.Peer{}, false
}

// stateDir returns the folder of the files that outlive the daemon. systemd gives a unit's StateDirectory in a variable.
func stateDir(c *config.Config) string {
	return cmp.Or(c.StateDir, os.Getenv("STATE_DIRECTORY"), c.SocketDir)
}

func stateFile(c *config.Config, name string) string { return filepath.Join(stateDir(c), name) }
