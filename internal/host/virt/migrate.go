package virt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/digitalocean/go-libvirt"
)

// ErrUnsettled means that a migration has failed without giving the domain back.
var ErrUnsettled = errors.New("libvirt does not show the domain back on this host")

// Migration is a live, peer-to-peer migration.
type Migration struct {
	Domain string
	// Destination is the peer's libvirt, and URI the proxy's socket.
	Destination, URI string
	// Channels is the number of multifd channels, and 1 for none.
	Channels                                 int
	AutoConverge, Persistent, UndefineSource bool
}

// Migrate returns when libvirt has ended the job. The end of ctx aborts the job.
func (h Host) Migrate(ctx context.Context, m Migration) error {
	flags := libvirt.MigrateLive | libvirt.MigratePeer2peer
	for flag, wanted := range map[libvirt.DomainMigrateFlags]bool{
		libvirt.MigrateParallel: m.Channels > 1, libvirt.MigrateAutoConverge: m.AutoConverge,
		libvirt.MigratePersistDest: m.Persistent, libvirt.MigrateUndefineSource: m.UndefineSource,
	} {
		if wanted {
			flags |= flag
		}
	}
	params := []libvirt.TypedParam{{Field: libvirt.MigrateParamURI, Value: *libvirt.NewTypedParamValueString(m.URI)}}
	if m.Channels > 1 {
		params = append(params, libvirt.TypedParam{Field: libvirt.MigrateParamParallelConnections, Value: *libvirt.NewTypedParamValueInt(int32(m.Channels))})
	}
	return h.call(context.WithoutCancel(ctx), func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByName(m.Domain)
		if err != nil || ctx.Err() != nil {
			return cmp.Or(err, context.Cause(ctx))
		}
		result := make(chan error, 1)
		go func() {
			_, err := l.DomainMigratePerform3Params(domain, libvirt.OptString{m.Destination}, params, nil, flags)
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
