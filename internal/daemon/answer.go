package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/journal"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxSurveys bounds the threads that a file server which hangs can hold.
const maxSurveys = 16

// answer takes each of the questions that [rdmaproto.Answer] lists.
func (d *Daemon) answer(ctx context.Context, hello rdmaproto.Hello) rdmaproto.Answer {
	s := d.settings.Load()
	switch {
	case hello.Listener.IsValid():
		return d.whatListens(ctx, s, hello.Listener)
	case hello.Awaited:
		return d.isAwaited(ctx, s, hello.GuestUUID)
	case hello.ID != "" && hello.Cancels:
		d.registry.cancel(hello.ID)
		return rdmaproto.Answer{}
	case hello.ID != "":
		r := d.registry.awaitEnd(ctx, hello.ID)
		return rdmaproto.Answer{DowntimeMS: r.DowntimeMS, Busy: r.Status == report.Running}
	case hello.Survey:
		answer, err := d.survey(ctx, s, hello.Needs)
		if err != nil {
			answer.Reason, answer.Remedy = advice.Split(err)
		}
		return answer
	case hello.GuestUUID != "":
		entry, _ := journal.In(stateDir(s.Config)).Find(hello.GuestUUID)
		return rdmaproto.Answer{Left: entry.Left, Returned: entry.Returned}
	}
	answer := rdmaproto.Answer{
		Addresses: slices.DeleteFunc(proc.Addresses(), func(addr netip.Addr) bool { return !addr.IsGlobalUnicast() }),
		Redirects: s.Redirect, Cordoned: d.cordon.isSet(),
		Draining: d.registry.isDraining(), Room: d.registry.roomFor(hello.Host, s.MaxMigrations),
	}
	if s.Platform == config.Libvirt {
		answer.MigrationHost = virt.MigrationHost()
	}
	if found := config.PeersNamed(s.Others, hello.Host); len(found) == 1 {
		answer.Asker = new(rdmaproto.Peer(found[0]))
	}
	return answer
}

// survey returns when ctx ends even if a look at a file does not.
func (d *Daemon) survey(ctx context.Context, s *settings, needs []rdmaproto.Need) (rdmaproto.Answer, error) {
	if s.Platform != config.Libvirt {
		return rdmaproto.Answer{}, fmt.Errorf("its platform is %s, and not libvirt", s.Platform)
	} else if len(needs) > rdmaproto.MaxNeeds {
		return rdmaproto.Answer{}, fmt.Errorf("the domain has over %d files and networks, which is more than can be checked", rdmaproto.MaxNeeds)
	}
	var answer rdmaproto.Answer
	done := make(chan error, 1)
	select {
	case d.surveys <- struct{}{}:
		go func() {
			defer func() { <-d.surveys }()
			room, err := s.Libvirt().Room(ctx)
			supplies, unknown := s.Libvirt().Supplies(ctx, needs)
			answer = rdmaproto.Answer{Supplies: supplies, FreeMemory: room.Available, FreeHugeMemory: room.Huge, UnpromisedMemory: room.Unpromised}
			done <- cmp.Or(err, unknown)
		}()
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return answer, err
	case <-ctx.Done():
		return rdmaproto.Answer{}, advice.With(errors.New("libvirt or a file system does not answer"), "see whether `virsh list` or `df` hangs")
	}
}

// whatListens tells nothing of a socket but that it is an incoming domain's, or not.
func (d *Daemon) whatListens(ctx context.Context, s *settings, addr netip.AddrPort) rdmaproto.Answer {
	// No connection comes from port 0, so only a listener is found.
	socket := proc.SocketFor(addr, netip.AddrPortFrom(addr.Addr(), 0), 0)
	incoming := d.refresh(true)
	i := slices.IndexFunc(incoming, func(t *transfer) bool { return socket != 0 && t.PID.Holds(socket) })
	if i < 0 {
		return rdmaproto.Answer{Listener: rdmaproto.ListenerOther}
	}
	kind, err := d.kindOf(ctx, incoming[i], addr)
	return d.offer(s, incoming[i], kind, err)
}

// isAwaited is whatListens for a guest's unix socket.
func (d *Daemon) isAwaited(ctx context.Context, s *settings, id string) rdmaproto.Answer {
	incoming := d.refresh(true)
	i := slices.IndexFunc(incoming, func(t *transfer) bool { return t.ID == id })
	if i < 0 {
		return rdmaproto.Answer{Listener: rdmaproto.ListenerOther, Reason: fmt.Sprintf("no QEMU waits for the guest %.40q", id)}
	}
	door, err := d.findDoor(ctx, incoming[i].Guest, rdmaproto.Hello{})
	if err == nil {
		door.Close()
		err = d.registry.wouldCarry(incoming[i].PID, false)
	}
	return d.offer(s, incoming[i], rdmaproto.ListenerMigration, err)
}

// offer answers for one of a transfer's listeners. err is why the daemon will not serve that.
func (d *Daemon) offer(s *settings, t *transfer, kind rdmaproto.Listener, err error) rdmaproto.Answer {
	answer := rdmaproto.Answer{Listener: kind, GuestUUID: t.ID, RequiresEncryption: s.RequireEncryption}
	if closed := d.refusesGuest(s, t); closed != nil && answer.Listener != rdmaproto.ListenerOther {
		answer.Cordoned, err = true, closed
	}
	if err != nil {
		answer.Listener = rdmaproto.ListenerPlain
		answer.Reason, answer.Remedy = advice.Split(err)
		answer.Busy = errors.Is(err, virt.ErrSlow)
		d.transfers.update(func() { t.cause = err })
	}
	return answer
}

// kindOf returns an error for a listener that is a migration's, and that the daemon will not serve.
func (d *Daemon) kindOf(ctx context.Context, t *transfer, addr netip.AddrPort) (rdmaproto.Listener, error) {
	domain, err := d.platform.Incoming(ctx, t.ID, addr)
	if err != nil {
		return "", err
	}
	listener, err := d.tcpListener(ctx, domain, addr)
	switch {
	case errors.Is(err, platform.ErrNotListening):
		return rdmaproto.ListenerOther, nil
	case err != nil:
		return "", err
	}
	if err := d.registry.wouldCarry(domain.PID, t.Recovers); err != nil {
		return "", err
	}
	if listener.Disks {
		return rdmaproto.ListenerDisks, nil
	}
	return rdmaproto.ListenerMigration, d.vet(ctx, domain)
}
