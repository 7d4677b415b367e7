// Package doctor checks whether this host is ready to migrate guests, and says
// what to do where it is not.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The results.
const (
	OK   = "ok"
	Warn = "warn" // migrations work, but could be better
	Fail = "fail"
)

// Finding is the result of one check. The JSON names are a promise to users.
type Finding struct {
	Check  string `json:"check"`
	Result string `json:"result"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// Findings are the results of several checks.
type Findings []Finding

func (f *Findings) ok(check, format string, args ...any) {
	*f = append(*f, Finding{check, OK, fmt.Sprintf(format, args...), ""})
}

func (f *Findings) add(check, result string, detail any, remedy string) {
	*f = append(*f, Finding{check, result, fmt.Sprint(detail), remedy})
}

// Failed says whether any check has failed.
func (f Findings) Failed() bool {
	return slices.ContainsFunc(f, func(one Finding) bool { return one.Result == Fail })
}

// Host checks this host.
func Host(ctx context.Context, c *config.Config) (f Findings) {
	f.devices(c)
	f.certificates(c)
	f.libvirt(ctx, c)
	f.daemon(ctx, c)
	f.rightToWrite(c)
	return f
}

// Migration checks what the migration of one domain to a peer needs.
func Migration(ctx context.Context, c *config.Config, domain string, peer config.Peer) (f Findings) {
	memory, err := libvirtOf(c).Memory(ctx, domain)
	if errors.Is(err, virt.ErrNoDomain) {
		f.add("domain "+domain, Fail, err, "`virsh list` shows the domains that can be migrated")
		return f
	} else if err != nil {
		f.add("libvirt", Fail, err, libvirtRemedy)
		return f
	}
	f.memory(memory)
	f.disks(ctx, c, domain)
	f.daemon(ctx, c)
	link, reached := f.Peer(ctx, c, peer, 0)
	if reached && memory.Shared && link.Transport == session.RDMA && link.MaxPinned < memory.Size {
		f.add("peer "+peer.Name, Warn, fmt.Sprintf("it pins at most %s of the guest's %s at a time", humanize.IBytes(link.MaxPinned), humanize.IBytes(memory.Size)),
			"raise max-pinned or LimitMEMLOCK there, unless that is meant")
	}
	return f
}

func (f *Findings) devices(c *config.Config) {
	if c.Transport == session.TCP {
		f.ok("rdma", "not used: the transport is tcp")
		return
	}
	for _, d := range rdma.Devices() {
		check := "device " + d.Name
		limits, err := rdma.Limits(d.Name)
		switch {
		case err != nil:
			f.add(check, Warn, err, "install rdma-core's providers, and run `modprobe rdma_ucm`")
		case !d.Active:
			f.add(check, Warn, "no port is active", "check the cable and `rdma link`; InfiniBand needs a subnet manager")
		case len(d.Addresses) == 0:
			f.add(check, Warn, "it has no IP address", "give its network interface one; on InfiniBand, that is IPoIB")
		case !limits.OnDemand:
			f.ok(check, "port active at %v; no on-demand paging, so memory that cannot be pinned is staged", d.Addresses)
		default:
			f.ok(check, "port active at %v; on-demand paging", d.Addresses)
		}
	}
	const remedy = "see `rdma link`, and the keys device and rdma-address; or set transport: tcp"
	if err := c.RDMA.Usable(); err != nil && c.Transport == session.RDMA {
		f.add("rdma", Fail, err, remedy)
	} else if err != nil {
		f.add("rdma", Warn, fmt.Sprintf("%v, so migrations use TCP", err), remedy)
	}
}

// lockedMemory judges the limit of whoever will pin.
func (f *Findings) lockedMemory(c *config.Config, who string, limit uint64, remedy string) {
	switch {
	case c.Transport == session.TCP:
	case limit == memlock.Unlimited:
		f.ok("locked memory", "%s has no limit", who)
	default:
		f.add("locked memory", Warn, fmt.Sprintf("%s may pin only %s, which slows RDMA down", who, humanize.IBytes(limit)), remedy)
	}
}

func (f *Findings) certificates(c *config.Config) {
	const notice, remedy = 30 * 24 * time.Hour, "make certificates with `qrdma-proxy certs`, copy this host's folder to tls-dir, and reload"
	if c.Insecure {
		f.add("certificates", Warn, "insecure is set, so whoever reaches the port can write to an incoming guest", remedy)
		return
	}
	for _, role := range []certs.Role{certs.Server, certs.Client} {
		check := string(role) + " certificate"
		identity, err := certs.Load(c.TLSDir, role)
		if err == nil {
			err = identity.Check()
		}
		if err != nil {
			f.add(check, Fail, err, remedy)
		} else if end := identity.Leaf().NotAfter; time.Until(end) < notice {
			f.add(check, Warn, "it expires on "+end.Format(time.DateOnly), remedy)
		} else {
			f.ok(check, "for %v, until %s", certs.Names(identity.Leaf()), end.Format(time.DateOnly))
		}
	}
}

const libvirtRemedy = "start libvirtd or virtqemud, run this as root, or set libvirt-socket"

func libvirtOf(c *config.Config) virt.Host {
	return virt.Host{Socket: c.LibvirtSocket, RunDir: c.LibvirtRunDir}
}

func (f *Findings) libvirt(ctx context.Context, c *config.Config) {
	version, err := libvirtOf(c).Version(ctx)
	var domains []virt.Memory
	if err == nil {
		domains, err = libvirtOf(c).Memories(ctx)
	}
	if err != nil {
		f.add("libvirt", Fail, err, libvirtRemedy+"; send and receive work without libvirt")
		return
	}
	f.ok("libvirt", "version %s, QEMU runs as %s", version, virt.QEMUUser())
	for _, memory := range domains {
		f.memory(memory)
	}
}

// disks fails a domain that QEMU itself would lose in a migration.
func (f *Findings) disks(ctx context.Context, c *config.Config, domain string) {
	check := "domain " + domain
	remedy := fmt.Sprintf("resume it once with `virsh resume %s`; you may suspend it again before you migrate it", domain)
	aborts, err := libvirtOf(c).AbortsIfMigrated(ctx, domain)
	if err != nil {
		f.add(check, Warn, "its disks cannot be checked: "+err.Error(), "if it arrived paused and has not run since, "+remedy)
	} else if aborts {
		f.add(check, Fail, "it arrived paused and has not run since, so its disks are inactive, and a QEMU before 10.0 would abort and lose the guest", remedy)
	}
}

func (f *Findings) daemon(ctx context.Context, c *config.Config) {
	status, err := daemon.ReadStatus(ctx, c.SocketDir)
	switch {
	case err != nil:
		f.add("daemon", Fail, err, "`journalctl -u qrdma-proxy` says why it does not run; send and receive work without it")
		f.lockedMemory(c, "this process", memlock.Limit(), "run `ulimit -l unlimited` first; the packaged service has no limit")
		return
	case status.Draining:
		f.add("daemon", Fail, "it is shutting down", "wait for it to come back")
	default:
		f.ok("daemon", "version %s, named %s", status.Version, status.Name)
	}
	limit := uint64(memlock.Unlimited)
	if status.LockedMemoryLimit != nil {
		limit = *status.LockedMemoryLimit
	}
	f.lockedMemory(c, "the daemon", limit, "set LimitMEMLOCK=infinity in its unit, and restart it")
}

// Peer checks the way to a peer, and measures it for about d.
func (f *Findings) Peer(ctx context.Context, c *config.Config, peer config.Peer, d time.Duration) (link source.Link, reached bool) {
	check := "peer " + peer.Name
	client, err := c.Client()
	if err == nil {
		link, err = source.Check(ctx, client(peer.Address), peer.Address, d)
	}
	if err != nil {
		remedy := "run `qrdma-proxy doctor` there"
		if !errors.As(err, new(*fabric.Rejected)) {
			remedy += ", and open its TCP port in the firewall"
		}
		f.add(check, Fail, err, remedy)
		return link, false
	}
	if _, unlisted := c.PeerNamed(peer.Name); unlisted == nil && !strings.EqualFold(link.Host, peer.Name) {
		f.add(check, Fail, fmt.Sprintf("it calls itself %q, so its QEMU cannot listen on %s", link.Host, daemon.SocketPath(c, peer.Name)),
			"use one name for it: in peers here, and as name there")
		return link, false
	}
	detail := fmt.Sprintf("%s, encrypted: %t, round trip %v", link.Transport, link.Encrypted, link.RoundTrip.Round(10*time.Microsecond))
	if d > 0 {
		detail += fmt.Sprintf(", %s/s on one lane", humanize.IBytes(link.Rate))
	}
	f.ok(check, "%s", detail)
	if link.Transport != session.RDMA && link.Reason != "" && c.Transport != session.TCP {
		f.add(check, Warn, "RDMA is not used: "+link.Reason, "check the devices of both hosts, and that they reach each other; or set transport: tcp")
	} else if link.Transport == session.RDMA && link.Block.Placement == rdmaproto.Staged {
		f.add(check, Warn, "pages are staged there: "+session.Printable(link.Block.Reason), "raise max-pinned or LimitMEMLOCK there")
	}
	return link, true
}
