package virt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/digitalocean/go-libvirt"
)

// ErrUnsettled means that a migration has failed without giving the domain back.
var ErrUnsettled = errors.New("libvirt does not show the domain back on this host")

// Migration is a live, peer-to-peer migration.
type Migration struct {
	Domain string
	// Destination is the peer's libvirt. URI is where QEMU sends the guest, and DisksURI, if set, its disks.
	Destination, URI, DisksURI string
	// Channels is the number of multifd channels, and 1 for none.
	Channels int
	// Bandwidth is in bytes a second. It and Downtime stay as they are if they are 0.
	Bandwidth uint64
	Downtime  time.Duration

	AutoConverge, Postcopy, Persistent, UndefineSource bool
	Unsafe                                             bool
	// Disks are the targets of those to copy, and Incremental leaves out their base images.
	Disks       []string
	Incremental bool
}

func (m Migration) flags() libvirt.DomainMigrateFlags {
	flags := libvirt.MigrateLive | libvirt.MigratePeer2peer
	for flag, wanted := range map[libvirt.DomainMigrateFlags]bool{
		libvirt.MigrateParallel: m.Channels > 1, libvirt.MigrateAutoConverge: m.AutoConverge, libvirt.MigratePostcopy: m.Postcopy,
		libvirt.MigratePersistDest: m.Persistent, libvirt.MigrateUndefineSource: m.UndefineSource,
		libvirt.MigrateNonSharedDisk: len(m.Disks) > 0 && !m.Incremental, libvirt.MigrateNonSharedInc: len(m.Disks) > 0 && m.Incremental,
		libvirt.MigrateUnsafe: m.Unsafe,
	} {
		if wanted {
			flags |= flag
		}
	}
	return flags
}

func (m Migration) params() (params []libvirt.TypedParam) {
	add := func(wanted bool, field string, value *libvirt.TypedParamValue) {
		if wanted {
			params = append(params, libvirt.TypedParam{Field: field, Value: *value})
		}
	}
	add(true, libvirt.MigrateParamURI, libvirt.NewTypedParamValueString(m.URI))
	add(m.DisksURI != "", libvirt.MigrateParamDisksURI, libvirt.NewTypedParamValueString(m.DisksURI))
	add(m.Channels > 1, libvirt.MigrateParamParallelConnections, libvirt.NewTypedParamValueInt(int32(m.Channels)))
	add(m.Bandwidth > 0, libvirt.MigrateParamBandwidth, libvirt.NewTypedParamValueUllong(m.Bandwidth>>20))
	for _, disk := range m.Disks {
		add(true, libvirt.MigrateParamMigrateDisks, libvirt.NewTypedParamValueString(disk))
	}
	return params
}

// Migrate returns when libvirt has ended the job. The end of ctx aborts the job, unless that is in postcopy.
func (h Host) Migrate(ctx context.Context, m Migration) error {
	if _, err := h.Version(ctx); err != nil { // the connection of the job must outlast ctx, and a wait for one must not
		return err
	}
	return h.call(context.WithoutCancel(ctx), func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByName(m.Domain)
		if err != nil || ctx.Err() != nil {
			return cmp.Or(err, context.Cause(ctx))
		}
		if m.Downtime > 0 {
			before, err := l.DomainMigrateGetMaxDowntime(domain, 0)
			if err = cmp.Or(err, l.DomainMigrateSetMaxDowntime(domain, uint64(m.Downtime.Milliseconds()), 0)); err != nil {
				return err
			}
			defer func() { _ = l.DomainMigrateSetMaxDowntime(domain, before, 0) }() // it matters only if the domain is still here
		}
		result := make(chan error, 1)
		go func() {
			_, err := l.DomainMigratePerform3Params(domain, libvirt.OptString{m.Destination}, m.params(), nil, m.flags())
			if err != nil && !isBack(l, domain) {
				err = fmt.Errorf("%v; %w", err, ErrUnsettled) //nolint:errorlint // call must not take it for ErrNoDomain
			}
			result <- err
		}()
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
		}
		for {
			_ = l.DomainAbortJob(domain) // it fails while the job has not begun, or is past aborting
			select {
			case err := <-result:
				return err
			case <-time.After(200 * time.Millisecond):
			}
		}
	})
}

// isBack says whether a domain is active, and no longer held for a migration. It
// stays held when libvirt cannot tell whether the destination runs it.
func isBack(l *libvirt.Libvirt, domain libvirt.Domain) bool {
	state, reason, err := l.DomainGetState(domain, 0)
	return err == nil && libvirt.DomainState(state) != libvirt.DomainShutoff && phaseOf(state, reason) == Settled
}

// IsAborted says whether somebody has ended a migration on purpose.
func IsAborted(err error) bool { return hasCode(err, libvirt.ErrOperationAborted) }

// Suspend stops a domain that is migrating. libvirt runs it again on whichever host it ends up.
func (h Host) Suspend(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainSuspend(domain) })
}

// RaiseDowntime sets a migration's downtime limit, unless that is as high already, and says whether it has.
// If the guest stays, libvirt itself puts back the limit with which the job began.
func (h Host) RaiseDowntime(ctx context.Context, name string, limit time.Duration) (raised bool, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		job, err := jobOf(l, domain)
		if err != nil || !job.Active {
			return err
		}
		now, err := l.DomainMigrateGetMaxDowntime(domain, 0)
		ms := uint64(limit.Milliseconds())
		if raised = err == nil && now < ms; raised {
			set := func(domain libvirt.Domain) error { return l.DomainMigrateSetMaxDowntime(domain, ms, 0) }
			err = h.change(ctx, domain, set, "migrate-setmaxdowntime", "--downtime", strconv.FormatUint(ms, 10))
		}
		return err
	})
	return raised && err == nil, err
}

// StartPostcopy switches a migration that allows it.
func (h Host) StartPostcopy(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainMigrateStartPostCopy(domain, 0) })
}

// Abort ends the named domain's migration, unless that is in postcopy. The guest runs on at the source.
func (h Host) Abort(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		return h.change(ctx, domain, l.DomainAbortJob, "domjobabort")
	})
}
