package virt

import (
	"context"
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
		if value, isNumber := p.Value.I.(uint64); isNumber {
			s[p.Field] = value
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

func jobOf(l *libvirt.Libvirt, domain libvirt.Domain) (Job, error) {
	kind, params, err := l.DomainGetJobStats(domain, 0)
	s := statsOf(params)
	return Job{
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
		limit, err := l.DomainMigrateGetMaxDowntime(d.handle, 0)
		if err != nil {
			return err
		}
		job, _ := jobOf(l, d.handle) // the limit matters to the guest, and the rest only to the status
		job.DowntimeLimit = time.Duration(limit) * time.Millisecond
		if mebibytes, err := l.DomainMigrateGetMaxSpeed(d.handle, 0); err == nil {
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
func (h Host) ArrivalDowntime(ctx context.Context, d Domain) (downtime *int64) {
	_ = h.ask(ctx, func(l *libvirt.Libvirt) error {
		_, params, err := l.DomainGetJobStats(d.handle, libvirt.DomainJobStatsCompleted|libvirt.DomainJobStatsKeepCompleted)
		downtime = statsOf(params).downtime()
		return err
	})
	return downtime
}
