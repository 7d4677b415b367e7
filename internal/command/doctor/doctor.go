// Package doctor checks whether this host is ready to migrate guests, and says
// what to do where it is not.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/gcm"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/session"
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

// fail takes the remedy that comes with an error, or else the fallback.
func (f *Findings) fail(check string, err error, fallback string) {
	cause, remedy := advice.Split(err)
	f.add(check, Fail, cause, cmp.Or(remedy, fallback))
}

// Judge adds what another package has found: a fault, if err is not nil, and warnings.
func (f *Findings) Judge(check string, err error, warnings []string) {
	if err != nil {
		f.fail(check, err, "")
	}
	for _, warning := range warnings {
		f.add(check, Warn, warning, "")
	}
}

// Failed says whether any check has failed.
func (f Findings) Failed() bool {
	return slices.ContainsFunc(f, func(one Finding) bool { return one.Result == Fail })
}

// Host checks this host.
func Host(ctx context.Context, c *config.Config) (f Findings) {
	f.devices(c)
	f.certificates(ctx, c)
	f.cipher(gcm.Fastest())
	if c.Platform == config.Libvirt {
		f.libvirt(ctx, c)
	} else {
		f.ok("platform", "%s, whose migrations use the ports %v", c.Platform, c.RedirectPorts)
	}
	status := f.daemon(ctx, c)
	f.redirect(ctx, c, status)
	if c.Platform == config.Libvirt {
		f.qemusTLS(status)
	}
	f.rightToWrite(c)
	return f
}

func (f *Findings) cipher(library gcm.Library) {
	if library.Why == nil {
		f.ok("cipher", "AES-GCM by %s", library.Name)
		return
	}
	f.add("cipher", Warn, fmt.Sprintf("AES-GCM by %s, which limits a fast link: %v", library.Name, library.Why),
		"install qrdma-proxy's package, or build it with `make build`")
}

// Migration checks what the migration of one domain to a peer needs.
func Migration(ctx context.Context, c *config.Config, domain string, peer config.Peer) (f Findings) {
	memory, err := c.Libvirt().Memory(ctx, domain)
	if errors.Is(err, virt.ErrNoDomain) {
		f.add("domain "+domain, Fail, err, "`virsh list` shows the domains that can be migrated")
		return f
	} else if err != nil {
		f.fail("libvirt", err, libvirtRemedy)
		return f
	}
	f = slices.Concat(Domain(ctx, c, memory), Daemon(ctx, c))
	link, reached := f.reach(ctx, c, peer)
	if reached {
		f.takesGuests(ctx, c, peer, Fail)
	}
	if reached && memory.Shared && link.Transport == session.RDMA && !link.Encrypted && link.MaxPinned < memory.Size {
		f.add("peer "+peer.Name, Warn, fmt.Sprintf("it pins at most %s of the guest's %s at a time", humanize.IBytes(link.MaxPinned), humanize.IBytes(memory.Size)),
			"raise max-pinned or LimitMEMLOCK there, unless that is meant")
	}
	return f
}

// Domain checks whether a domain can be migrated, and how.
func Domain(ctx context.Context, c *config.Config, memory virt.Memory) (f Findings) {
	f.memory(c, memory)
	f.disks(ctx, c, memory.Domain)
	return f
}

// Daemon checks this host's daemon.
func Daemon(ctx context.Context, c *config.Config) (f Findings) {
	if status := f.daemon(ctx, c); status != nil && len(status.Redirect) > 0 {
		f.wayToDaemon(ctx, c, status)
	}
	return f
}

// Destination checks the way to a peer's daemon and libvirt.
func Destination(ctx context.Context, c *config.Config, peer config.Peer) (f Findings) {
	if _, reached := f.reach(ctx, c, peer); reached {
		f.takesGuests(ctx, c, peer, Fail)
	}
	return f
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

const libvirtRemedy = "see whether `virsh -c qemu:///system list` works, and libvirt's log"

func (f *Findings) libvirt(ctx context.Context, c *config.Config) {
	version, err := c.Libvirt().Version(ctx)
	var domains []virt.Memory
	if err == nil {
		domains, err = c.Libvirt().Memories(ctx)
	}
	if err != nil {
		f.fail("libvirt", err, libvirtRemedy)
		return
	}
	f.ok("libvirt", "version %s, QEMU runs as %s", version, virt.QEMUUser())
	if c.Libvirt().IsReadOnly() {
		f.login(ctx, c.Libvirt())
	}
	for _, memory := range domains {
		f.memory(c, memory)
	}
}

// disks fails a domain that QEMU itself would lose in a migration.
func (f *Findings) disks(ctx context.Context, c *config.Config, domain string) {
	check := "domain " + domain
	remedy := fmt.Sprintf("resume it once with `virsh resume %s`; you may suspend it again before you migrate it", domain)
	aborts, err := c.Libvirt().AbortsIfMigrated(ctx, domain)
	if err != nil {
		f.add(check, Warn, "its disks cannot be checked: "+err.Error(), "if it arrived paused and has not run since, "+remedy)
	} else if aborts {
		f.add(check, Fail, "it arrived paused and has not run since, so its disks are inactive, and a QEMU before 10.0 would abort and lose the guest", remedy)
	}
}

// daemon returns its status, or nil if it does not answer.
func (f *Findings) daemon(ctx context.Context, c *config.Config) *daemon.Status {
	status, err := daemon.ReadStatus(ctx, c.SocketDir)
	switch {
	case err != nil:
		f.fail("daemon", err, "`journalctl -u qrdma-proxy` says why it does not run")
		f.lockedMemory(c, "this process", memlock.Limit(), "run `ulimit -l unlimited` first; the packaged service has no limit")
		return nil
	case status.Draining:
		f.add("daemon", Fail, "it is shutting down", "wait for it to come back")
	case status.Cordoned:
		f.ok("daemon", "version %s, named %s; it is cordoned, and takes no guests", status.Version, status.Name)
	default:
		f.ok("daemon", "version %s, named %s", status.Version, status.Name)
	}
	limit := uint64(memlock.Unlimited)
	if status.LockedMemoryLimit != nil {
		limit = *status.LockedMemoryLimit
	}
	f.lockedMemory(c, "the daemon", limit, "set LimitMEMLOCK=infinity in its unit, and restart it")
	return &status
}
