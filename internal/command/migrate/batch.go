package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

const (
	maxTries = 3
	// backoff is the wait before the second try, and doubles.
	backoff = 2 * time.Second
	// lookInterval is how often a domain that cannot start is looked at again.
	lookInterval = time.Second
	// checkLife is for how long a domain's checks hold. Its disks or a peer's may change while it is queued.
	checkLife = 10 * time.Second
)

// guest is a domain, and what is planned for it.
type guest struct {
	Domain
	from    *site
	memory  virt.Memory
	options config.Config

	// target has its memory booked, and is nil until it has passed the checks for one.
	target    *target
	passage   *passage
	checkedAt time.Time
	move      *Move

	failures  int
	failedAt  *target
	refusedBy map[*target]error
	notBefore time.Time
	// waitsSince is zero unless something other than this batch is holding it up.
	waitsSince time.Time
}

func newGuest(from *site, m virt.Memory, options config.Config) *guest {
	domain := Domain{Name: m.Domain, Size: m.Size, Status: Queued, AutoConverge: options.AutoConverge, resident: m.Resident}
	return &guest{Domain: domain, from: from, memory: m, options: options, refusedBy: map[*target]error{}}
}

func (g *guest) release() {
	if g.target != nil {
		g.target.book(g.memory, -1)
	}
	g.target = nil
}

// end is for a guest that has not moved.
func (g *guest) end(status string, reason error) {
	if status != Unknown {
		g.release()
	}
	g.Status, g.Reason = status, reason.Error()
}

// Batch moves many domains: off this host after PlanEvacuation, or back to it after PlanRestore.
// But for Summary, one goroutine may use it.
type Batch struct {
	Config *config.Config
	Log    *slog.Logger
	// Show is given the results of each check.
	Show func(doctor.Findings)

	*cluster
	// carry runs a move and keeps the journal, and discover adds the guests that are new.
	carry    func(context.Context, *Move) (warning, err error)
	discover func(context.Context) (found bool, err error)

	began   time.Time
	targets []*target
	guests  []*guest
	// host has the parts of the summary that are not of a guest.
	host    Summary
	summary atomic.Pointer[Summary]
}

// Summary returns how the batch stands.
func (b *Batch) Summary() Summary { return *cmp.Or(b.summary.Load(), &Summary{Domains: []Domain{}}) }

func (b *Batch) publish() {
	s := b.host
	s.Domains, s.TotalMS = []Domain{}, time.Since(b.began).Milliseconds()
	for _, g := range b.guests {
		if g.move != nil {
			g.Report = new(g.move.Report())
		}
		s.Domains = append(s.Domains, g.Domain)
	}
	b.summary.Store(&s)
}

// open checks this host's daemon, and reads the journal.
func (b *Batch) open(ctx context.Context) (err error) {
	b.began = time.Now()
	findings := doctor.Daemon(ctx, b.Config)
	if b.Show(findings); findings.Failed() {
		return errors.New("a check has failed, so nothing was started")
	}
	status, err := daemon.ReadStatus(ctx, b.Config.SocketDir)
	if b.host.Cordoned = status.Cordoned; err != nil {
		return err
	}
	b.cluster, err = openCluster(ctx, b.Config, b.Log)
	return err
}

// add plans for guests. The largest go first, since they are the hardest to fit.
func (b *Batch) add(ctx context.Context, guests []*guest) {
	slices.SortFunc(guests, func(a, b *guest) int { return cmp.Or(cmp.Compare(b.Size, a.Size), cmp.Compare(a.Name, b.Name)) })
	for _, g := range guests {
		b.guests = append(b.guests, g)
		if g.Status == Queued {
			b.isReady(ctx, g)
		}
	}
}

type result struct {
	guest        *guest
	warning, err error
}

// Run returns when no domain is queued or running. The end of ctx aborts the running ones.
func (b *Batch) Run(ctx context.Context) error {
	defer b.publish()
	results := make(chan result)
	for {
		b.dispatch(ctx, results)
		b.publish()
		if s := b.Summary(); s.Count(Queued)+s.Count(Running) == 0 {
			if ctx.Err() != nil {
				return nil
			}
			if found, err := b.discover(ctx); err != nil || !found {
				return err
			}
		}
		select {
		case r := <-results:
			b.conclude(ctx, r)
		case <-time.After(pollInterval):
		}
	}
}

func (b *Batch) running(counts func(*guest) bool) (n int) {
	for _, g := range b.guests {
		if g.Status == Running && counts(g) {
			n++
		}
	}
	return n
}

// dispatch starts the queued guests that there is room for.
func (b *Batch) dispatch(ctx context.Context, results chan<- result) {
	for _, g := range b.guests {
		switch {
		case g.Status != Queued:
		case ctx.Err() != nil:
			g.end(Left, fmt.Errorf("not started: %w", context.Cause(ctx)))
		case b.running(func(*guest) bool { return true }) >= b.Config.Concurrency || time.Now().Before(g.notBefore):
		case b.isReady(ctx, g) && b.hasRoom(ctx, g):
			b.start(ctx, g, results)
		default:
			g.notBefore = time.Now().Add(lookInterval)
		}
	}
}

// wait keeps a guest queued for a cause that may pass, says so at once, and leaves it after max-wait.
func (b *Batch) wait(g *guest, cause error) {
	if g.waitsSince.IsZero() && !b.Config.DryRun {
		b.Log.Warn("the domain has to wait", "domain", g.Name, "cause", cause, "max-wait", b.Config.MaxWait)
	}
	g.Reason = cause.Error()
	if time.Since(sinceOrNow(&g.waitsSince)) >= b.Config.MaxWait {
		g.end(Left, fmt.Errorf("it has waited for the max-wait of %v: %w", b.Config.MaxWait, cause))
		b.Log.Error("the domain is left", "domain", g.Name, "cause", g.Reason)
	}
}

var errGone = errors.New("somebody else has stopped or moved it")

func errBusy(job virt.Job) error {
	return fmt.Errorf("it is in a %s; wait for that, or end it with `virsh domjobabort`", job.Kind)
}

// isReady says whether a guest has a target for which it has just passed the checks. If not, it waits or has ended.
func (b *Batch) isReady(ctx context.Context, g *guest) bool {
	var err error
	if job, _ := g.from.libvirt.Job(ctx, g.Name); job.Active { // libvirt makes most of the checks wait for a job
		err = passing{errBusy(job)}
		if b.isOnItsWay(ctx, g) {
			g.waitsSince = time.Now()
		}
	} else if g.target == nil || time.Since(g.checkedAt) > checkLife || b.refresh(ctx, g.target) != nil {
		err = b.assign(ctx, g)
	}
	switch {
	case err == nil:
		g.Reason = ""
	case ctx.Err() != nil:
		g.end(Left, fmt.Errorf("not started: %w", context.Cause(ctx)))
	case errors.Is(err, virt.ErrNoDomain):
		g.end(Gone, errGone)
	case errors.Is(err, errPassing):
		b.wait(g, err)
	default:
		g.end(Left, err)
	}
	return err == nil
}

// isOnItsWay says whether a guest that has been waiting is in a migration that will end, as one may be that an interrupted run has left.
func (b *Batch) isOnItsWay(ctx context.Context, g *guest) bool {
	if g.waitsSince.IsZero() {
		return false
	}
	status, _ := daemon.ReadStatus(ctx, b.Config.SocketDir)
	return slices.ContainsFunc(status.Migrations, func(r report.Report) bool {
		return r.Guest == g.Name && r.Status == report.Running && r.EtaMS != nil
	})
}

// hasRoom keeps within both daemons' max-migrations. To wait for the batch's own migrations is no wait that needs an end.
func (b *Batch) hasRoom(ctx context.Context, g *guest) bool {
	status, err := daemon.ReadStatus(ctx, b.Config.SocketDir)
	if err == nil && status.Draining {
		err = errors.New("this host's daemon is shutting down")
	}
	own := b.running(func(*guest) bool { return true })
	busy := own
	for _, r := range status.Migrations {
		// One that waits its turn holds no place, and may wait long for a peer that this batch does not use.
		if r.Status == report.Running && !r.Waiting && b.running(func(other *guest) bool { return other.Name == r.Guest }) == 0 {
			busy++
		}
	}
	toTarget := b.running(func(other *guest) bool { return other.target == g.target })
	switch {
	case err != nil:
	case busy >= status.MaxMigrations && own > 0, !g.target.isLocal && toTarget >= g.target.room && toTarget > 0:
		return false
	case busy >= status.MaxMigrations:
		err = errors.New("this host is at its max-migrations")
	case !g.target.isLocal && g.target.room == 0:
		err = fmt.Errorf("%s is at its max-migrations", g.target.Name)
	default:
		return true
	}
	b.wait(g, err)
	return false
}

func (b *Batch) start(ctx context.Context, g *guest, results chan<- result) {
	p := *g.passage
	p.options.AutoConverge = g.AutoConverge
	move := newMove(&p, b.Log)
	move.atOnce = b.Config.Concurrency
	move.stopsIfStuck = !g.AutoConverge && !p.options.Postcopy && p.options.Timeout == 0
	g.move, g.Status, g.Reason, g.waitsSince = move, Running, "", time.Time{}
	g.Tries++
	b.Log.Info("moving", "domain", g.Name, "peer", g.Peer, "try", g.Tries)
	go func() {
		warning, err := b.carry(ctx, move)
		results <- result{g, warning, err}
	}()
}

// conclude decides what becomes of a guest whose try has ended.
func (b *Batch) conclude(ctx context.Context, r result) {
	g, err := r.guest, r.err
	log := b.Log.With("domain", g.Name, "peer", g.Peer)
	if r.warning != nil {
		g.Warnings = append(slices.Clone(g.Warnings), r.warning.Error())
		b.host.incomplete = true
	}
	if err == nil {
		g.Status = Moved
		log.Info("moved", "total_ms", g.move.Report().TotalMS)
		return
	}
	g.Status, g.Reason, g.checkedAt = Queued, err.Error(), time.Time{}
	g.target.askedAt = time.Time{}
	switch {
	case handover.IsUnknown(err):
		g.end(Unknown, err)
	case errors.Is(err, virt.ErrNoDomain):
		g.end(Gone, errGone)
	case ctx.Err() == nil && errors.Is(err, errNotConverging):
		g.AutoConverge = true
		log.Warn("the guest does not converge, so it is moved again with auto-converge, which slows it down until it has arrived")
	case ctx.Err() == nil && errors.Is(err, errPassing) && g.failures+1 < maxTries:
		g.notBefore, g.failedAt = time.Now().Add(backoff<<g.failures), g.target
		g.failures++
		log.Warn("the migration has failed, and will be tried again", "cause", err)
	case ctx.Err() == nil && !errors.Is(err, errPassing) && !virt.IsAborted(err) && len(g.refusedBy)+1 < len(b.targets):
		g.refusedBy[g.target] = fmt.Errorf("%s has refused it: %w", g.Peer, err)
		log.Warn("libvirt has refused the migration, so another peer is tried", "cause", err)
	default:
		g.end(Left, err)
		log.Error("the domain is left", "cause", err)
	}
}
