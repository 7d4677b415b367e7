package daemon

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/tunnel"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// A platform copies a guest's disks before its memory, so a block migration begins with its first disk.
// The memory's migration takes over that one's report, and the disks' connections stay open until its end.

// Disk is the copy of one disk, under way. The JSON names are a promise to users.
type Disk struct {
	// ID is that of its migration.
	ID    string `json:"id"`
	Role  string `json:"role"`
	Peer  string `json:"peer"`
	Guest string `json:"guest"`
	Bytes uint64 `json:"bytes"`
}

// liveDisk counts the bytes of one.
type liveDisk struct {
	// of is the migration as the first disk began it.
	of    *live
	bytes atomic.Uint64
}

func (disk *liveDisk) now() Disk {
	r := disk.of.tracker.Report()
	return Disk{ID: r.ID, Role: r.Role, Peer: r.Peer, Guest: r.Guest, Bytes: disk.bytes.Load()}
}

// newDisk returns the first disk of a migration, until the registry finds an earlier one.
func (d *Daemon) newDisk(id, role, peer string, domain platform.Guest) *liveDisk {
	m := d.newLive(d.claimDisks(domain.PID), id, role, peer, domain)
	m.copiesDisks = true
	return &liveDisk{of: m}
}

// sendDisk carries a connection to a peer's NBD server.
func (d *Daemon) sendDisk(by way, conn tunnel.Conn) {
	s := d.settings.Load()
	domain, err := d.platform.Outgoing(d.migrations, proc.Peer(conn))
	disk := d.newDisk(report.NewID(), report.Source, by.peer, domain)
	config, address, unlisted := s.reach(by)
	first := false
	if err = cmp.Or(err, unlisted); err == nil {
		first, err = d.registry.addDisk(disk)
	}
	var t tunnel.Source
	if id := disk.now().ID; err == nil {
		hello := rdmaproto.Hello{ID: id, GuestUUID: domain.ID, Listener: by.dialled}
		t, err = tunnel.Dial(d.migrations, config, address, hello, d.log.With("migration", id, "domain", domain.Name))
	}
	if err != nil {
		d.refuseDisk(disk, err)
		_ = conn.Close()
		return
	}
	ctx, stop := context.WithCancel(d.migrations)
	if first {
		d.workers.Go(func() { d.followDisks(ctx, domain, disk.of.tracker, t) })
	}
	result := t.Run(d.migrations, conn, disk.of.tracker, &disk.bytes)
	stop()
	d.recordDisk(disk, result)
}

// followDisks tells both hosts' reports how far the copy is, until the memory follows.
func (d *Daemon) followDisks(ctx context.Context, domain platform.Guest, tracker *report.Tracker, peer tunnel.Source) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var forecast flow.Forecast
	var sent uint64
	d.platform.FollowDisks(ctx, domain, func(p platform.DiskProgress) {
		// QEMU counts in steps of many megabytes, and the daemon does not see the holes that it skips.
		sent = max(sent, p.Sent, min(tracker.Report().BytesDisk, p.Total))
		remaining := p.Total - min(p.Total, sent)
		outlook := rdmaproto.Outlook{TotalBytes: p.Total + p.Memory, RemainingBytes: new(remaining + p.Memory)}
		forecast.Note(flow.Sample{At: time.Now(), Pass: 1, Sent: sent})
		if left, known := forecast.TimeLeft(remaining + p.Resident); known {
			outlook.EtaMS = new(left.Milliseconds())
		}
		peer.Announce(ctx, outlook)
		if !tracker.SetDisksOutlook(outlook) {
			stop()
		}
	})
}

// admitDisk ties a session to the NBD server of the domain that it names.
func (d *Daemon) admitDisk(ctx context.Context, s *settings, peer *session.Destination, domain platform.Guest, err error) (session.Handler, error) {
	disk := d.newDisk(peer.Hello.ID, report.Destination, peer.Hello.Host, domain)
	var server door
	if err = cmp.Or(err, d.refusesGuest(s, disk.of.transfer)); err == nil {
		server, err = d.findDoor(ctx, domain, peer.Hello)
	}
	if err == nil {
		defer server.Close()
		_, err = d.registry.addDisk(disk)
	}
	var conn net.Conn
	if err == nil {
		conn, err = server.Dial(ctx)
	}
	if err != nil {
		d.refuseDisk(disk, err)
		return nil, err
	}
	return tunnel.New(peer, conn.(tunnel.Conn), disk.of.tracker, &disk.bytes, func(result error) { d.recordDisk(disk, result) }), nil
}

// refuseDisk records the refusal of the whole migration, which cannot go on without the disk.
func (d *Daemon) refuseDisk(disk *liveDisk, cause error) {
	d.refuse(disk.of, cause)
	d.registry.endDisk(disk)
}

var errNoMemory = errors.New("the platform has ended the job while its disks were being copied")

// recordDisk also ends the migration, if that has not come as far as the memory.
func (d *Daemon) recordDisk(disk *liveDisk, result error) {
	now, m := disk.now(), disk.of
	log := d.log.With("migration", now.ID, "domain", now.Guest, "role", now.Role, "peer", now.Peer, "bytes", now.Bytes)
	if result != nil {
		log.Error("a disk's connection has failed", "cause", result)
	} else {
		log.Info("a disk's connection has ended")
	}
	if last := d.registry.endDisk(disk); !last {
		return
	}
	if m.transfer != nil { // it may be found refused or bypassed, which tells more
		select {
		case <-m.transfer.concluded:
		case <-d.migrations.Done():
		}
	}
	if d.registry.copying(m.qemu, m.transfer) == m {
		d.record(m, cmp.Or(result, errNoMemory))
	}
}
