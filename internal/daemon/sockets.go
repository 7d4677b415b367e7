package daemon

import (
	"context"
	"io/fs"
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
	file fs.FileInfo // nil if it could not be read
	stop context.CancelFunc
}

func (p *peerSocket) isAt(path string) bool {
	now, err := os.Lstat(path)
	return err == nil && os.SameFile(now, p.file)
}

// openSockets also replaces a socket whose file has been removed or bound anew.
func (d *Daemon) openSockets(s *settings) error {
	for _, name := range s.OwnNames {
		dir, err := d.dir.sub(name, s.owner)
		if err != nil {
			return err
		}
		dir.close()
	}
	for _, p := range s.Others {
		var err error
		if open := d.sockets[p.Name]; open != nil && open.isAt(SocketPath(s.Config, p.Name)) {
			err = open.dir.give(socketName, s.owner, s.SocketMode)
		} else {
			d.closeSocket(p.Name)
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
	file, _ := os.Lstat(SocketPath(s.Config, peer))
	d.sockets[peer] = &peerSocket{dir, file, stop}
	d.workers.Go(func() {
		port := &intake.Port{Listener: listener, Keeper: d.keeper, Dial: intake.Dialer("unix", SocketPath(s.Config, peer))}
		take := func(in intake.Channel) bool {
			taken, refused, err := d.take(ctx, way{peer: peer, port: port}, in)
			if err != nil {
				d.refuse(refused, err)
			}
			return taken
		}
		port.Serve(ctx, take, func(cause error) { d.log.Error("cannot take a connection from QEMU", "cause", cause) })
	})
	return nil
}

// closeSockets closes those of all peers but the ones to keep. The migrations that
// came through them go on.
func (d *Daemon) closeSockets(keep []config.Peer) {
	for name := range d.sockets {
		if !slices.ContainsFunc(keep, func(p config.Peer) bool { return p.Name == name }) {
			d.closeSocket(name)
		}
	}
}

func (d *Daemon) closeSocket(peer string) {
	if socket := d.sockets[peer]; socket != nil {
		socket.stop()
		socket.dir.remove(socketName)
		socket.dir.close()
		delete(d.sockets, peer)
	}
}
