package platform

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
)

type libvirtHost struct {
	Options
	dir runDir
}

func (l *libvirtHost) libvirt() virt.Host { return l.Settings().Libvirt() }

func guestOf(d virt.Domain) Guest {
	return Guest{Name: d.Name, ID: d.UUID, PID: d.PID, Recovers: d.Phase == virt.Postcopy}
}

func domainOf(g Guest) virt.Domain {
	d := virt.Domain{Name: g.Name, UUID: g.ID, PID: g.PID}
	if g.Recovers {
		d.Phase = virt.Postcopy
	}
	return d
}

// Outgoing proves that the process is the domain that it claims to be. Otherwise a
// QEMU that has been broken into could feed another guest's incoming migration.
func (l *libvirtHost) Outgoing(ctx context.Context, pid proc.PID) (Guest, error) {
	domain, err := l.libvirt().DomainOf(ctx, pid)
	if errors.Is(err, virt.ErrNoDomain) {
		err = fmt.Errorf("process %d is not a domain of this host's libvirt, by the pid files in %s; for other QEMUs, set platform: qemu or use qrdma-proxy send", pid, l.dir.path)
	}
	return guestOf(domain), err
}

func (l *libvirtHost) Incoming(ctx context.Context, id string, _ netip.AddrPort) (Guest, error) {
	domain, err := l.libvirt().Domain(ctx, id)
	if err != nil {
		err = fmt.Errorf("domain %q on %s: %w", id, l.Settings().Name, err)
	} else if domain.Phase == virt.Settled {
		err = fmt.Errorf("domain %q on %s is not waiting for a migration", domain.Name, l.Settings().Name)
	}
	return guestOf(domain), err
}

// Listeners returns those of a domain's sockets that belong to none of its devices.
func (l *libvirtHost) Listeners(ctx context.Context, g Guest) ([]*TCPListener, error) {
	description, err := l.libvirt().LiveXML(ctx, domainOf(g))
	if err != nil {
		return nil, err
	}
	found, err := tcpListeners(g.PID)
	for _, listener := range found {
		listener.Doubtful = strings.Contains(description, "<qemu:arg")
	}
	return slices.DeleteFunc(found, func(l *TCPListener) bool { return mentionsPort(description, l.bound.Port()) }), err
}

// mentionsPort finds the consoles, serial ports and forwarded ports in a domain's XML. The ports of a migration are not in it.
func mentionsPort(xml string, port uint16) bool {
	return regexp.MustCompile(fmt.Sprintf(`(?i)(port|service|websocket|start)=['"]?%d\b|:%[1]d\b`, port)).MatchString(xml)
}

func (l *libvirtHost) Socket(g Guest, disks bool) (*UnixListener, error) {
	return l.Settings().ownSocket(g, disks)
}

func (l *libvirtHost) Source(g Guest, stage Stage) host.Outgoing {
	return &host.LibvirtSource{Libvirt: l.libvirt(), Domain: domainOf(g), AutoConverge: stage.AutoConverge, MayPostcopy: stage.Postcopy}
}

func (l *libvirtHost) Destination(g Guest, dial Dial) host.Incoming {
	return &host.LibvirtDestination{BareDestination: host.BareDestination{Connect: dial}, Libvirt: l.libvirt(), Domain: domainOf(g), Log: l.Log, Go: l.Go}
}

func (*libvirtHost) HasJobs() bool         { return true }
func (l *libvirtHost) Activity() Activity  { return l.dir.read() }
func (l *libvirtHost) Connector() proc.PID { return l.libvirt().Driver() }

func (l *libvirtHost) Watch(ctx context.Context, changed func()) {
	watch(ctx, l.dir.path, false, changed)
}

// Progress goes by libvirt's count, which holds for any kind of connection.
func (l *libvirtHost) Progress(ctx context.Context, g Guest, stage Stage) Progress {
	const tlsPort, sshPort = 16514, 22
	encrypted := stage.TLS
	if stage.Tunnelled {
		encrypted = !slices.ContainsFunc(l.Connector().Connections(), func(c proc.Connection) bool {
			return !c.Incoming && c.Remote.Port() != tlsPort && c.Remote.Port() != sshPort
		})
	}
	if stage.Tunnelled && !encrypted { // it is to be stopped at once
		return Progress{}
	}
	job, _ := l.libvirt().Job(ctx, g.Name)
	return Progress{Sent: job.Sent, DiskSent: job.DiskSent, Encrypted: encrypted}
}

func (l *libvirtHost) FollowDisks(ctx context.Context, g Guest, report func(DiskProgress)) {
	memory, _ := l.libvirt().Memory(ctx, g.Name)
	l.libvirt().FollowJob(ctx, domainOf(g), func(job virt.Job) {
		if total := job.DiskSent + job.DiskRemaining; total > 0 {
			report(DiskProgress{Sent: job.DiskSent, Total: total, Memory: memory.Size, Resident: memory.Resident})
		}
	})
}

func (l *libvirtHost) Abort(ctx context.Context, g Guest) error {
	return l.libvirt().Abort(ctx, g.Name)
}

func (l *libvirtHost) Downtime(ctx context.Context, g Guest) *int64 {
	return l.libvirt().ArrivalDowntime(ctx, domainOf(g))
}
