package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/prometheus/procfs"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// answer tells a peer what listens at an address, what downtime a migration had, or how this host stands.
func (d *Daemon) answer(ctx context.Context, hello rdmaproto.Hello) rdmaproto.Answer {
	s := d.settings.Load()
	if hello.Listener.IsValid() {
		return d.whatListens(ctx, s, hello.Listener)
	}
	if hello.ID != "" {
		return rdmaproto.Answer{DowntimeMS: d.registry.awaitEnd(ctx, hello.ID).DowntimeMS}
	}
	answer := rdmaproto.Answer{
		Addresses:     slices.DeleteFunc(proc.Addresses(), func(addr netip.Addr) bool { return !addr.IsGlobalUnicast() }),
		MigrationHost: virt.MigrationHost(), FreeHugeMemory: proc.FreeHugeMemory(),
		Draining: d.registry.isDraining(), Room: d.registry.roomFor(hello.Host, s.MaxMigrations),
	}
	if fs, err := procfs.NewDefaultFS(); err == nil {
		if memory, err := fs.Meminfo(); err == nil && memory.MemAvailableBytes != nil {
			answer.FreeMemory = *memory.MemAvailableBytes
		}
	}
	return answer
}

// whatListens tells nothing of a socket but that it is an incoming domain's, or not.
func (d *Daemon) whatListens(ctx context.Context, s *settings, addr netip.AddrPort) rdmaproto.Answer {
	// No connection comes from port 0, so only a listener is found.
	socket := proc.SocketFor(addr, netip.AddrPortFrom(addr.Addr(), 0), 0)
	incoming := d.refresh(true)
	i := slices.IndexFunc(incoming, func(t *transfer) bool { return socket != 0 && t.QEMU.Holds(socket) })
	if i < 0 {
		return rdmaproto.Answer{Listener: rdmaproto.ListenerOther}
	}
	t := incoming[i]
	answer := rdmaproto.Answer{GuestUUID: t.UUID, RequiresEncryption: s.RequireEncryption}
	var err error
	if answer.Listener, err = d.kindOf(ctx, s, t, addr); err != nil {
		answer.Listener = rdmaproto.ListenerPlain
		answer.Reason, answer.Remedy = advice.Split(err)
		answer.Busy = errors.Is(err, virt.ErrSlow)
		d.transfers.update(func() { t.cause = err })
	}
	return answer
}

// kindOf returns an error for a listener that is a migration's, and that the daemon will not serve.
func (d *Daemon) kindOf(ctx context.Context, s *settings, t *transfer, addr netip.AddrPort) (rdmaproto.Listener, error) {
	domain, err := s.waitingDomain(ctx, t.UUID)
	if err != nil {
		return "", err
	}
	listener, err := s.tcpListener(ctx, domain, addr)
	switch {
	case errors.Is(err, virt.ErrNotListening):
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
	return rdmaproto.ListenerMigration, s.vet(ctx, domain)
}
