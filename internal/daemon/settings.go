package daemon

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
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
	libvirt  virt.Host
	owner    owner
}

// newSettings takes what all migrations share, whichever settings they began with.
func newSettings(c *config.Config, shared *lane.Shared) (s *settings, err error) {
	s = &settings{Config: c, Cluster: c.Cluster(context.Background()), libvirt: c.Libvirt()}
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
		if s.identity, err = certs.Load(c.TLSDir, certs.Client); err != nil {
			return nil, err
		}
	}
	s.owner, err = lookUpOwner(c.SocketOwner)
	return s, err
}

func (s *settings) peer(name string) (config.Peer, bool) {
	if i := slices.IndexFunc(s.Others, func(p config.Peer) bool { return p.Name == name }); i >= 0 {
		return s.Others[i], true
	}
	return config.Peer{}, false
}

// stateFile returns the path of a file that outlives the daemon. systemd gives a unit's StateDirectory in a variable.
func stateFile(c *config.Config, name string) string {
	return filepath.Join(cmp.Or(c.StateDir, os.Getenv("STATE_DIRECTORY"), c.SocketDir), name)
}
