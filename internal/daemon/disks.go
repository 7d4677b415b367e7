package daemon

import (
	"cmp"
	"context"
	"net"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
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
	qemu  proc.PID
	bytes atomic.Uint64
}

func newDisk(id, role, peer string, domain virt.Domain) *liveDisk {
	return &liveDisk{Disk: Disk{ID: id, Role: role, Peer: peer, Guest: domain.Name}, qemu: domain.PID}
}

// sendDisk carries a connection to a peer's NBD server.
func (d *Daemon) sendDisk(by way, conn tunnel.Conn) {
	s := d.settings.Load()
	domain, err := s.domainOf(d.migrations, proc.Peer(conn))
	d.claimDisks(domain.PID)
	disk := newDisk(report.NewID(), report.Source, by.peer, domain)
	config, address, unlisted := s.reach(by)
	if err = cmp.Or(err, unlisted); err == nil {
		err = d.registry.addDisk(disk)
	}
	var t tunnel.Source
	if err == nil {
		hello := rdmaproto.Hello{ID: disk.ID, GuestUUID: domain.UUID, Listener: by.dialled}
		t, err = tunnel.Dial(d.migrations, config, address, hello, d.log.With("migration", disk.ID))
	}
	if err != nil {
		d.refuseDisk(disk, domain, err)
		_ = conn.Close()
		return
	}
	d.recordDisk(disk, t.Run(d.migrations, conn, &disk.bytes))
}

// admitDisk ties a session to the NBD server of the domain that it names.
func (d *Daemon) admitDisk(ctx context.Context, s *settings, peer *session.Destination) (session.Handler, error) {
	domain, err := s.waitingDomain(ctx, peer.Hello.GuestUUID)
	disk := newDisk(peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	var server door
	if err == nil {
		d.claimDisks(domain.PID)
		server, err = s.findDoor(ctx, domain, peer.Hello)
	}
	if err == nil {
		defer server.Close()
		err = d.registry.addDisk(disk)
	}
	var conn net.Conn
	if err == nil {
		conn, err = server.Dial(ctx)
	}
	if err != nil {
		d.refuseDisk(disk, domain, err)
		return nil, err
	}
	return tunnel.New(peer, conn.(tunnel.Conn), &disk.bytes, func(result error) { d.recordDisk(disk, result) }), nil
}

// refuseDisk records the refusal of the whole migration, which cannot go on without the disk.
func (d *Daemon) refuseDisk(disk *liveDisk, domain virt.Domain, cause error) {
	d.registry.endDisk(disk)
	d.refuse(newLive(disk.ID, disk.Role, disk.Peer, domain), cause)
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
