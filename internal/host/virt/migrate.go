package virt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	CopyStorageAll, CopyStorageInc, Unsafe             bool
}

func (m Migration) flags() libvirt.DomainMigrateFlags {
	flags := libvirt.MigrateLive | libvirt.MigratePeer2peer
	for flag, wanted := range map[libvirt.DomainMigrateFlags]bool{
		libvirt.MigrateParallel: m.Channels > 1, libvirt.MigrateAutoConverge: m.AutoConverge, libvirt.MigratePostcopy: m.Postcopy,
		libvirt.MigratePersistDest: m.Persistent, libvirt.MigrateUndefineSource: m.UndefineSource,
		libvirt.MigrateNonSharedDisk: m.CopyStorageAll, libvirt.MigrateNonSharedInc: m.CopyStorageInc, libvirt.MigrateUnsafe: m.Unsafe,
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
	return params
}

// Migrate returns when libvirt has ended the job. The end of ctx aborts the job, unless that is in postcopy.
func (h Host) Migrate(ctx context.Context, m Migration) error {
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

// MayPass says whether another try of a migration could end otherwise: the error is of a connection, a
// process or a time limit, and neither libvirt's judgement of the domain nor somebody's abort.
func MayPass(err error) bool {
	var failure libvirt.Error
	if !errors.As(err, &failure) {
		return !errors.Is(err, ErrUnsettled) && !errors.Is(err, ErrNoDomain)
	}
	return slices.Contains([]libvirt.ErrorNumber{
		libvirt.ErrOperationFailed, libvirt.ErrOperationTimeout, libvirt.ErrSystemError, libvirt.ErrRPC, libvirt.ErrInternalError, libvirt.ErrNoConnect,
	}, libvirt.ErrorNumber(failure.Code))
}

// Suspend stops a domain that is migrating. libvirt runs it again on whichever host it ends up.
func (h Host) Suspend(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainSuspend(domain) })
}

// StartPostcopy switches a migration that allows it.
func (h Host) StartPostcopy(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainMigrateStartPostCopy(domain, 0) })
}

// Abort ends the named domain's migration, unless that is in postcopy. The guest runs on at the source.
func (h Host) Abort(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainAbortJob(domain) })
}
