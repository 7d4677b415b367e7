package daemon

import (
	"cmp"
	"context"
	"io/fs"
	"net"
	"os"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/intake"
)

// peerSocket is the sockets that lead to one peer.
type peerSocket struct {
	dir   *socketDir
	files map[string]fs.FileInfo // by path; nil for one that could not be read
	stop  context.CancelFunc
}

func (p *peerSocket) isInPlace() bool {
	for path, file := range p.files {
		if now, err := os.Lstat(path); err != nil || !os.SameFile(now, file) {
			return false
		}
	}
	return true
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
		if open := d.sockets[p.Name]; open != nil && open.isInPlace() {
			err = cmp.Or(open.dir.give(config.SocketName, s.owner, s.SocketMode), open.dir.give(config.DisksName, s.owner, s.SocketMode))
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
	listener, err := dir.listen(config.SocketName, s.owner, s.SocketMode)
	if err != nil {
		dir.close()
		return err
	}
	disks, err := dir.listen(config.DisksName, s.owner, s.SocketMode)
	if err != nil {
		_ = listener.Close()
		dir.remove(config.SocketName)
		dir.close()
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	open := &peerSocket{dir, map[string]fs.FileInfo{}, stop}
	for _, path := range []string{s.SocketPath(peer), s.DisksPath(peer)} {
		open.files[path], _ = os.Lstat(path)
	}
	d.sockets[peer] = open
	d.workers.Go(func() {
		defer context.AfterFunc(ctx, func() { _ = disks.Close() })()
		d.acceptAll(disks, func(conn net.Conn) { d.sendDisk(way{peer: peer}, conn.(*net.UnixConn)) })
	})
	d.workers.Go(func() {
		port := &intake.Port{Listener: listener, Keeper: d.keeper, Dial: intake.Dialer("unix", s.SocketPath(peer))}
		take := func(in intake.Channel) bool { return d.take(ctx, way{peer: peer, port: port}, in) }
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
		socket.dir.remove(config.SocketName)
		socket.dir.remove(config.DisksName)
		socket.dir.close()
		delete(d.sockets, peer)
	}
}
