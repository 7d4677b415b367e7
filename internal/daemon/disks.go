package daemon

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/tunnel"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Disk is the copy of one disk, under way. The JSON names are a promise to users.
type Disk struct {
	ID    string `json:"id"`
	Role  string `json:"role"`
	Peer  string `json:"peer"`
	Guest string `json:"guest"`
	Bytes uint64 `json:"bytes"`
}

// liveDisk counts the bytes of one.
type liveDisk struct {
	Disk
	bytes atomic.Uint64
}

// sendDisk carries a connection to a peer's NBD server.
func (d *Daemon) sendDisk(s *settings, peer config.Peer, conn *redirect.Conn) {
	domain, err := s.domainOf(d.migrations, proc.Peer(conn))
	disk := &liveDisk{Disk: Disk{ID: report.NewID(), Role: report.Source, Peer: peer.Name, Guest: domain.Name}}
	if err == nil {
		err = d.registry.addDisk(disk)
	}
	var t tunnel.Source
	if err == nil {
		hello := rdmaproto.Hello{ID: disk.ID, GuestUUID: domain.UUID, Listener: conn.Dialled}
		t, err = tunnel.Dial(d.migrations, s.client(peer.Address), peer.Address, hello, d.log.With("migration", disk.ID))
	}
	if err != nil {
		d.registry.endDisk(disk)
		d.giveUp(s, peer.Name, conn, nil, err)
		return
	}
	d.recordDisk(disk, t.Run(d.migrations, conn, &disk.bytes))
}

// admitDisk ties a session to the NBD server of the domain that it names.
func (d *Daemon) admitDisk(ctx context.Context, s *settings, peer *session.Destination) (session.Handler, error) {
	domain, err := s.waitingDomain(ctx, peer.Hello.GuestUUID)
	if err != nil {
		return nil, err
	}
	listener, err := s.tcpListener(ctx, domain, peer.Hello.Listener)
	if err == nil && !listener.Disks {
		err = fmt.Errorf("port %d of domain %q is not its NBD server", peer.Hello.Listener.Port(), domain.Name)
	}
	disk := &liveDisk{Disk: Disk{ID: peer.Hello.ID, Role: report.Destination, Peer: peer.Hello.Host, Guest: domain.Name}}
	if err == nil {
		err = d.registry.addDisk(disk)
	}
	var conn net.Conn
	if err == nil {
		conn, err = listener.Dial(ctx)
	}
	if err != nil {
		d.registry.endDisk(disk)
		return nil, err
	}
	return tunnel.New(peer, conn.(*net.TCPConn), &disk.bytes, func(result error) { d.recordDisk(disk, result) }), nil
}

func (d *Daemon) recordDisk(disk *liveDisk, result error) {
	defer d.registry.endDisk(disk)
	log := d.log.With("migration", disk.ID, "domain", disk.Guest, "role", disk.Role, "peer", disk.Peer, "bytes", disk.bytes.Load())
	if result != nil {
		log.Error("a disk's connection has failed", "cause", result)
	} else {
		log.Info("a disk's connection has ended")
	}
}
