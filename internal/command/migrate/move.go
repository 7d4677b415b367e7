// Package migrate has libvirt move domains through the daemon: one, all of a host's, or those back again.
package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const pollInterval = 200 * time.Millisecond

var errNotConverging = errors.New("the guest dirties memory faster than that is sent")

// CheckOptions refuses those that contradict each other.
func CheckOptions(c *config.Config) error {
	switch {
	case c.CopyStorageAll && c.CopyStorageInc:
		return config.Errorf("give either --copy-storage-all or --copy-storage-inc")
	case c.TimeoutPostcopy && c.Timeout == 0:
		return config.Errorf("--timeout-postcopy needs --timeout")
	}
	return nil
}

// Move is one try to migrate a domain.
type Move struct {
	*passage
	log *slog.Logger
	// stopsIfStuck aborts a migration that is not converging.
	stopsIfStuck bool
	// atOnce is how many migrations share this host's cores.
	atOnce int

	own    *report.Tracker // stands in until the daemon has a report
	latest atomic.Pointer[report.Report]
	// missedDaemon means that this host's daemon has not answered at some time, and raised that the move has raised the downtime limit.
	missedDaemon, raised bool
}

// newMove returns a move that begins now.
func newMove(p *passage, log *slog.Logger) *Move {
	role := report.Source
	if p.to.isLocal {
		role = report.Destination
	}
	m := &Move{passage: p, atOnce: 1, log: log.With("domain", p.domain.Name)}
	m.own = report.NewTracker("", role, p.peer().Name, p.domain.Name)
	m.latest.Store(new(m.own.Report()))
	return m
}

// Report returns how the move stands. Any goroutine may call it.
func (m *Move) Report() report.Report { return *m.latest.Load() }

// refuse ends a move that has not been run.
func (m *Move) refuse(cause error) {
	m.own.End(cause)
	m.latest.Store(new(m.own.Report()))
}

// Run returns when libvirt has ended the job, which the end of ctx aborts. The error matches errPassing
// if the migration has broken or a host has not answered, and not if libvirt has refused to begin it.
func (m *Move) Run(ctx context.Context) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	watching, stop := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() { m.watch(watching, abort) })
	migration, err := m.describe(ctx)
	if err == nil {
		err = m.from.libvirt.Migrate(ctx, migration)
	}
	stop()
	watcher.Wait()

	m.own.End(err)
	final := m.lastWord()
	mayPass := virt.IsUnanswered(err) || !virt.IsAborted(err) && (final.ID != "" || m.missedDaemon)
	switch {
	case err == nil && (final.ID == "" || final.Status == report.Bypassed):
		m.log.Warn("the daemon has not carried this migration, so it has crossed in the clear", "cause", cmp.Or(final.Error, "see the daemon's log"))
	case err == nil:
	case ctx.Err() != nil && !errors.Is(err, virt.ErrUnsettled):
		err = fmt.Errorf("aborted: %w", context.Cause(ctx))
	case final.Error != "" && final.Error != err.Error():
		err = fmt.Errorf("%w; the daemon says: %s", err, final.Error)
	}
	if errors.Is(err, virt.ErrUnsettled) {
		err = handover.Verdict{Cause: err, Advice: "run `virsh domstate --reason` on both hosts, and resume the domain at the source only if the destination does not have it"}
	}
	final.SetResult(err) // libvirt has the last word
	if errors.Is(err, errNotConverging) {
		final.Cancel()
	}
	m.latest.Store(&final)
	if err != nil && mayPass {
		return passing{err}
	}
	return err
}

// lastWord returns the daemon's report once that has ended, which is a moment after libvirt's job.
// A job that has failed before any connection has none.
func (m *Move) lastWord() report.Report {
	const untilBegun, untilEnded = time.Second, 5 * time.Second
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		r, waited := m.look(), time.Since(began)
		if r.ID == "" && waited > untilBegun || r.ID != "" && r.Status != report.Running || waited > untilEnded {
			return r
		}
	}
}

// channelsFor gives each of some migrations its share of half the cores. Where that is a single
// one, multifd only costs: the daemon spreads one channel over several connections too, and the
// migration thread of QEMU 7.2 spins while it waits for a multifd channel.
func channelsFor(migrations int) int {
	return max(1, min(runtime.NumCPU()/2/migrations, host.DefaultChannels()))
}

// describe adds the way to the passage's migration.
func (m *Move) describe(ctx context.Context) (virt.Migration, error) {
	d := m.migration()
	usual := channelsFor(m.atOnce)
	if d.Postcopy { // most QEMUs do not have both postcopy and multifd
		usual = 1
	}
	d.Channels = host.CapChannels(cmp.Or(m.options.Channels, usual), m.log)
	to, redirects, err := m.destination(ctx)
	d.Destination = to.LibvirtURI
	if err != nil {
		return d, err
	}
	// The redirect keeps to the network that the peer's libvirt has been given, and a confined QEMU needs no rule for it.
	if redirects {
		answer, err := m.to.standing(ctx)
		d.URI = config.URI("tcp", cmp.Or(answer.MigrationHost, to.Host()), "")
		return d, err
	}
	d.URI = config.URI("unix", "", m.options.SocketPath(to.Name))
	if len(d.Disks) > 0 {
		d.DisksURI = config.URI("unix", "", m.options.DisksPath(to.Name))
	}
	return d, nil
}

// look returns the report of this migration that this host's daemon has, or else the move's own.
func (m *Move) look() report.Report {
	own := m.own.Report()
	status, err := daemon.ReadStatus(context.Background(), m.options.SocketDir)
	m.missedDaemon = m.missedDaemon || err != nil
	for _, r := range status.Migrations {
		if r.Role == own.Role && r.Guest == own.Guest && r.Started.After(own.Started) {
			r.DowntimeRaised = r.DowntimeRaised || m.raised
			return r
		}
	}
	return own
}

// watch keeps the report up to date, and steps in as the options say. The timeout stands still while
// the migration waits its turn, since to suspend the guest would not shorten that wait.
func (m *Move) watch(ctx context.Context, abort context.CancelCauseFunc) {
	c, libvirt, began, steppedIn := &m.options, m.from.libvirt, time.Now(), false
	for looked := began; notify.Sleep(ctx, pollInterval) == nil; looked = time.Now() {
		r := m.look()
		if r.Waiting {
			began = began.Add(time.Since(looked))
		}
		m.latest.Store(&r)
		// A step that fails, as it does before the job has begun, is tried again.
		switch late := c.Timeout > 0 && time.Since(began) > c.Timeout; {
		case steppedIn || r.Waiting:
		case late && c.TimeoutPostcopy:
			steppedIn = r.ID != "" && m.step(ctx, libvirt.StartPostcopy, "the timeout has passed, so the migration switches to postcopy")
		case !late && r.NotConverging && m.raisesDowntime(ctx, r):
		case r.NotConverging && c.Postcopy && !c.TimeoutPostcopy:
			steppedIn = m.step(ctx, libvirt.StartPostcopy, "the migration is not converging, so it switches to postcopy")
		case late:
			// Suspended before its job has begun, a domain would stay so.
			job, _ := libvirt.Job(ctx, m.domain.Name)
			steppedIn = job.Active && m.step(ctx, libvirt.Suspend, "the timeout has passed, so the guest is suspended until it has arrived")
		case r.NotConverging && m.stopsIfStuck:
			steppedIn = true
			for _, end := range []*site{m.from, m.to} { // a daemon that is not told records a failure, which harms no guest
				_, _ = end.ask(ctx, rdmaproto.Hello{ID: r.ID, Cancels: true})
			}
			abort(errNotConverging)
		}
	}
}

// raisesDowntime says whether the report was made under a lower limit than max-downtime allows, and raises that.
func (m *Move) raisesDowntime(ctx context.Context, r report.Report) bool {
	limit := min(time.Duration(r.DowntimeNeededMS)*time.Millisecond, m.options.MaxDowntime)
	if limit.Milliseconds() <= r.DowntimeLimitMS {
		return false
	}
	raised, err := m.from.libvirt.RaiseDowntime(ctx, m.domain.Name, limit)
	if raised {
		m.raised = true
		m.log.Warn(host.RaisedMessage, "downtime_limit_ms", limit.Milliseconds(), "downtime_needed_ms", r.DowntimeNeededMS)
	}
	return err == nil || virt.IsUnanswered(err)
}

func (m *Move) step(ctx context.Context, do func(context.Context, string) error, news string) (done bool) {
	if do(ctx, m.domain.Name) != nil {
		return false
	}
	m.log.Warn(news)
	return true
}
