package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// answer tells a peer what listens at an address, what downtime a migration had, or how this host stands.
func (d *Daemon) answer(ctx context.Context, hello rdmaproto.Hello) rdmaproto.Answer {
	s := d.settings.Load()
	if hello.Listener.IsValid() {
		listener, err := d.whatListens(ctx, s, hello.Listener)
		if err != nil {
			return rdmaproto.Answer{Listener: rdmaproto.ListenerPlain, Reason: err.Error()}
		}
		return rdmaproto.Answer{Listener: listener}
	}
	if hello.ID != "" {
		return rdmaproto.Answer{DowntimeMS: d.registry.awaitEnd(ctx, hello.ID).DowntimeMS}
	}
	answer := d.survey.of(s)
	answer.Draining, answer.Room = d.registry.isDraining(), d.registry.roomFor(hello.Host, s.MaxMigrations)
	if fs, err := procfs.NewDefaultFS(); err == nil {
		if memory, err := fs.Meminfo(); err == nil && memory.MemAvailableBytes != nil {
			answer.FreeMemory = *memory.MemAvailableBytes
		}
	}
	answer.FreeHugeMemory = proc.FreeHugeMemory()
	return answer
}

// whatListens returns an error for a listener that is, or may be, a migration's, and that the daemon will not serve.
func (d *Daemon) whatListens(ctx context.Context, s *settings, addr netip.AddrPort) (rdmaproto.Listener, error) {
	if err := s.checkPort(addr); err != nil {
		return "", err
	}
	pid := proc.TCPListener(addr)
	domain, err := s.libvirt.DomainOf(ctx, pid)
	switch {
	case pid == 0:
		return rdmaproto.ListenerNone, nil
	case errors.Is(err, virt.ErrNoDomain) && !pid.IsQEMU():
		return rdmaproto.ListenerOther, nil
	case err != nil:
		return "", err
	case domain.Phase == virt.Settled:
		return "", s.notWaiting(domain)
	}
	listener, err := s.tcpListener(ctx, domain, addr)
	switch {
	case err != nil:
		return "", err
	case listener.Disks && d.registry.isDraining() && !s.RequireEncryption:
		return "", errDraining
	case listener.Disks:
		return rdmaproto.ListenerDisks, nil
	case listener.Bypassed():
		return "", errBypassed
	case s.RequireEncryption: // the source might send the guest in the clear, so let the session be refused
		return rdmaproto.ListenerMigration, nil
	}
	return rdmaproto.ListenerMigration, d.registry.wouldCarry(domain, s.MaxMigrations)
}

// survey is the part of an answer that is slow to find out. Every peer of a cluster keeps asking for it.
type survey struct {
	mu     sync.Mutex
	at     time.Time
	latest rdmaproto.Answer
}

func (v *survey) of(s *settings) rdmaproto.Answer {
	v.mu.Lock()
	defer v.mu.Unlock()
	if time.Since(v.at) > time.Second {
		v.latest.Addresses = slices.DeleteFunc(proc.Addresses(), func(addr netip.Addr) bool { return !addr.IsGlobalUnicast() })
		v.latest.OtherPorts, v.at = proc.ServicePorts(s.RedirectPorts.Has), time.Now()
	}
	return v.latest
}
