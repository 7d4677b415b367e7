package virt

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// jobInterval is as often as virsh and Nova ask.
const jobInterval = 500 * time.Millisecond

// Job is what libvirt says of a domain's migration.
type Job struct {
	// Active means that the domain has a job, such as a migration or a backup.
	Active bool
	// Kind names that job, in a word or two.
	Kind string
	// Pass is 0 until memory is being sent.
	Pass                     int
	Remaining, DiskRemaining uint64
	Sent, DiskSent           uint64
	DirtyRate                uint64
	// The limits, which platforms change as a migration goes on. Bandwidth is in bytes a second.
	DowntimeLimit time.Duration
	Bandwidth     uint64
}

type stats map[string]uint64

func statsOf(params []libvirt.TypedParam) stats {
	s := stats{}
	for _, p := range params {
		switch value := p.Value.I.(type) {
		case uint64:
			s[p.Field] = value
		case int32:
			s[p.Field] = uint64(value)
		}
	}
	return s
}

// downtime prefers the figure that does not depend on the two hosts' clocks being alike.
func (s stats) downtime() *int64 {
	for _, field := range []string{libvirt.DomainJobDowntimeNet, libvirt.DomainJobDowntime} {
		if ms, told := s[field]; told {
			return new(int64(ms))
		}
	}
	return nil
}

// KindMigration is the Kind of a job that moves a domain to or from its host.
const KindMigration = "migration"

var jobKinds = map[libvirt.DomainJobOperation]string{
	libvirt.DomainJobOperationStrMigrationIn: KindMigration, libvirt.DomainJobOperationStrMigrationOut: KindMigration,
	libvirt.DomainJobOperationStrBackup: "backup", libvirt.DomainJobOperationStrSnapshot: "snapshot",
	libvirt.DomainJobOperationStrSave: "save", libvirt.DomainJobOperationStrDump: "dump",
}

func jobOf(l *libvirt.Libvirt, domain libvirt.Domain) (Job, error) {
	kind, params, err := l.DomainGetJobStats(domain, 0)
	if hasCode(err, libvirt.ErrOperationUnsupported) { // libvirt has no figures of an incoming migration
		return Job{Active: true, Kind: KindMigration}, nil
	}
	s := statsOf(params)
	return Job{
		Kind:   cmp.Or(jobKinds[libvirt.DomainJobOperation(s[libvirt.DomainJobOperationStr])], "job"),
		Active: libvirt.DomainJobType(kind) != libvirt.DomainJobNone, Pass: int(s[libvirt.DomainJobMemoryIteration]),
		Remaining: s[libvirt.DomainJobMemoryRemaining], DiskRemaining: s[libvirt.DomainJobDiskRemaining],
		Sent: s[libvirt.DomainJobMemoryProcessed], DiskSent: s[libvirt.DomainJobDiskProcessed],
		DirtyRate: s[libvirt.DomainJobMemoryDirtyRate] * s[libvirt.DomainJobMemoryPageSize],
	}, err
}

// Job returns the named domain's job, without its limits.
func (h Host) Job(ctx context.Context, name string) (job Job, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		job, err = jobOf(l, domain)
		return err
	})
	return job, err
}

// FollowJob reports on a domain's migration until ctx ends. It outlasts a restart of libvirt.
func (h Host) FollowJob(ctx context.Context, d Domain, report func(Job)) {
	poll := func(l *libvirt.Libvirt) error {
		limit, err := l.DomainMigrateGetMaxDowntime(d.handle(), 0)
		if err != nil {
			return err
		}
		job, _ := jobOf(l, d.handle()) // the limit matters to the guest, and the rest only to the status
		job.DowntimeLimit = time.Duration(limit) * time.Millisecond
		if mebibytes, err := l.DomainMigrateGetMaxSpeed(d.handle(), 0); err == nil {
			job.Bandwidth = min(mebibytes, 1<<40) << 20
		}
		report(job)
		return nil
	}
	for ctx.Err() == nil {
		_ = h.call(ctx, func(l *libvirt.Libvirt) (err error) {
			for err == nil {
				if err = poll(l); err == nil {
					err = notify.Sleep(ctx, jobInterval)
				}
			}
			return err
		})
		_ = notify.Sleep(ctx, jobInterval)
	}
}

// ArrivalDowntime returns for how many milliseconds a domain that has come to this host stood still, or nil.
// libvirt runs the guest before it ends the job and keeps its figures, which on a busy host is long before.
func (h Host) ArrivalDowntime(ctx context.Context, d Domain) (downtime *int64) {
	const patience, interval = 30 * time.Second, 20 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for ended := false; !ended && ctx.Err() == nil; {
		err := h.call(ctx, func(l *libvirt.Libvirt) error {
			job, err := jobOf(l, d.handle())
			if err != nil {
				return err
			}
			kind, params, err := l.DomainGetJobStats(d.handle(), libvirt.DomainJobStatsCompleted|libvirt.DomainJobStatsKeepCompleted)
			downtime = statsOf(params).downtime()
			ended = err == nil && (!job.Active || libvirt.DomainJobType(kind) != libvirt.DomainJobNone)
			return err
		})
		if ended = ended || errors.Is(err, ErrNoDomain) || hasCode(err, libvirt.ErrOperationInvalid); !ended {
			_ = notify.Sleep(ctx, interval)
		}
	}
	return downtime
}
