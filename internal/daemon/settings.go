package daemon

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// settings are what a reload replaces. A migration keeps those that it began with.
type settings struct {
	*config.Config
	config.Cluster
	server  session.Config
	client  func(address string) session.Config
	libvirt virt.Host
	owner   owner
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
	s.owner, err = lookUpOwner(c.SocketOwner)
	return s, err
}

func (s *settings) peer(name string) (config.Peer, bool) {
	if i := slices.IndexFunc(s.Others, func(p config.Peer) bool { return p.Name == name }); i >= 0 {
		return s.Others[i], true
	}
	return config.Peer{}, false
}

func (s *settings) ask(ctx context.Context, peer config.Peer, question rdmaproto.Hello) (rdmaproto.Answer, error) {
	welcome, err := session.Ask(ctx, s.client(peer.Address), peer.Address, question)
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	return *welcome.Answer, nil
}

func (s *settings) redirect() redirect.Settings {
	return redirect.Settings{On: s.Redirect, Peers: s.Others, Ports: s.RedirectPorts, Guard: s.RequireEncryption}
}

// stateFile returns the path of a file that outlives the daemon. systemd gives a unit's StateDirectory in a variable.
func (s *settings) stateFile(name string) string {
	return filepath.Join(cmp.Or(s.StateDir, os.Getenv("STATE_DIRECTORY"), s.SocketDir), name)
}
