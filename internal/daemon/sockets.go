package daemon

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/intake"
)

const socketName = "sock"

// SocketPath returns where QEMU connects to migrate to a host. On that host, it is
// where QEMU listens.
func SocketPath(c *config.Config, host string) string {
	return filepath.Join(c.SocketDir, host, socketName)
}

// peerSocket is the socket that leads to one peer.
type peerSocket struct {
	dir  *socketDir
	stop context.CancelFunc
}

// ownNames returns the ways in which peers may spell this host.
func (s *settings) ownNames() []string {
	names := []string{s.Name}
	for _, p := range s.Peers {
		if s.IsSelf(p) {
			names = append(names, p.Name)
		}
	}
	return slices.Compact(names)
}

func (d *Daemon) openSockets(s *settings) error {
	for _, name := range s.ownNames() {
		dir, err := d.dir.sub(name, s.owner)
		if err != nil {
			return err
		}
		dir.close()
	}
	for _, p := range s.Peers {
		var err error
		if open := d.sockets[p.Name]; open != nil {
			err = open.dir.give(socketName, s.owner, s.SocketMode)
		} else if !s.IsSelf(p) {
			err = d.openSocket(s, p.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *Daemon) openSocket(s *settings, peer string) error {
	dir, err := d.dir.sub(peer, owner{os.Geteuid(), -1})
	if err != nil {
		return err
	}
	listener, err := dir.listen(socketName, s.owner, s.SocketMode)
	if err != nil {
		dir.close()
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	d.sockets[peer] = &peerSocket{dir, stop}
	d.workers.Go(func() {
		intake.Serve(ctx, listener, d.log, func(in intake.Channel) bool { return d.take(ctx, peer, in) })
	})
	return nil
}

// closeSockets closes those of all peers but the ones to keep. The migrations that
// came through them go on.
func (d *Daemon) closeSockets(keep []config.Peer) {
	for name, socket := range d.sockets {
		if !slices.ContainsFunc(keep, func(p config.Peer) bool { return p.Name == name }) {
			socket.stop()
			socket.dir.remove(socketName)
			socket.dir.close()
			delete(d.sockets, name)
		}
	}
}
