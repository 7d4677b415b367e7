package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// takeOver finds the way for redirected connections to one address. Only the peer can tell what
// they are: an NBD server speaks first, so there may be no bytes to go by. It is asked anew each
// time, since libvirt reuses a port at once.
func (d *Daemon) takeOver(name string, conns []*redirect.Conn) {
	s := d.settings.Load()
	answer, err := rdmaproto.Answer{}, errors.New("the address is no longer a peer's")
	peer, listed := s.peer(name)
	if listed {
		answer, err = s.ask(d.migrations, peer, rdmaproto.Hello{Listener: conns[0].Dialled})
	}
	for _, conn := range conns {
		switch {
		// All channels of a migration must go one way, even if the link is down for a moment.
		case answer.Listener == rdmaproto.ListenerMigration || err != nil && conn.Beside(redirect.Carried):
			d.carry(s, name, conn)
		case answer.Listener == rdmaproto.ListenerDisks:
			d.workers.Go(func() { d.sendDisk(s, peer, conn) })
		case answer.Listener == rdmaproto.ListenerOther || !d.mayBeMigration(s, conn):
			d.pass(conn, nil, func() {})
		default:
			d.giveUp(s, name, conn, nil, cmp.Or(err, fmt.Errorf("%s says: %s", name, cmp.Or(answer.Reason, "nothing listens there"))))
		}
	}
}

// mayBeMigration is false only if the process that has connected is known to be doing something else.
func (d *Daemon) mayBeMigration(s *settings, conn *redirect.Conn) bool {
	pid := proc.Peer(conn)
	domain, err := s.libvirt.DomainOf(d.migrations, pid)
	if err != nil {
		return pid == 0 || pid.IsLibvirt() || pid.IsQEMU()
	}
	job, err := s.libvirt.Job(d.migrations, domain.Name)
	return err != nil || job.Active
}

// carry treats a connection as one that QEMU has made to the peer's socket.
func (d *Daemon) carry(s *settings, peer string, conn *redirect.Conn) {
	conn.Go(redirect.Carried)
	owner := sync.OnceValue(func() proc.PID { return proc.Peer(conn) })
	d.redirected.Add(d.migrations, conn, func(in intake.Channel) bool {
		if !s.RequireEncryption && conn.Beside(redirect.Passed) { // as the main channel has gone
			d.pass(conn, in.Head, d.registry.hold())
			return true
		}
		if in.Kind == stream.ChannelMultifd {
			in.PID = owner()
		}
		taken, refused, err := d.take(d.migrations, way{peer, &d.redirected, conn.Dialled}, in)
		if err != nil && s.RequireEncryption {
			d.refuse(refused, err)
		} else if err != nil {
			d.giveUp(s, peer, conn, in.Head, err)
			return true
		}
		return taken
	})
}

// giveUp leaves a connection of a migration to plain QEMU, unless that would send a guest in the clear.
func (d *Daemon) giveUp(s *settings, peer string, conn *redirect.Conn, head []byte, cause error) {
	if s.RequireEncryption {
		domain, _ := s.libvirt.DomainOf(d.migrations, proc.Peer(conn)) // libvirt may have connected, and then the domain is not known
		conn.Reset()
		d.refuse(newLive(report.NewID(), report.Source, peer, domain), fmt.Errorf("require-encryption is set, and the migration cannot be carried: %w", cause))
		return
	}
	if !conn.Beside(redirect.Passed) {
		d.log.Warn("a migration is left to plain QEMU", "peer", peer, "address", conn.Dialled, "cause", cause)
	}
	d.registry.countPassed()
	d.pass(conn, head, d.registry.hold())
}

// pass joins a connection to the address that it was meant for. It returns once that is connected,
// so that the order of connections holds. ended is called in any case.
func (d *Daemon) pass(conn *redirect.Conn, head []byte, ended func()) {
	far, err := conn.DialOn(d.migrations)
	if err != nil {
		conn.Reset()
		ended()
		return
	}
	conn.Go(redirect.Passed)
	d.workers.Go(func() {
		defer ended()
		conn.Splice(d.migrations, far, head)
	})
}
