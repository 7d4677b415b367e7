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
	// patience is for how long a daemon, here or at a peer, is waited for.
	patience = time.Minute
	// lookInterval is how often a domain that cannot start is looked at again.
	lookInterval = time.Second
)

// guest is a domain, and what is planned for it.
type guest struct {
	Domain
	memory    virt.Memory
	target    *target // nil unless it is queued, running or has moved
	move      *Move
	failures  int
	notBefore time.Time
}

// Evacuation moves all active domains off this host. It keeps no record: what has moved is no
// longer here, so another run carries on. But for Summary, one goroutine may use it.
type Evacuation struct {
	Config *config.Config
	Log    *slog.Logger
	// Show is given the results of each check.
	Show func(doctor.Findings)

	began      time.Time
	targets    []*target
	guests     []*guest
	daemonDown time.Time
	summary    atomic.Pointer[Summary]
}

// Summary returns how the evacuation stands.
func (e *Evacuation) Summary() Summary {
	return *cmp.Or(e.summary.Load(), &Summary{Domains: []Domain{}})
}

func (e *Evacuation) publish() {
	s := Summary{Domains: []Domain{}, TotalMS: time.Since(e.began).Milliseconds()}
	for _, g := range e.guests {
		if g.move != nil {
			g.Report = new(g.move.Report())
		}
		s.Domains = append(s.Domains, g.Domain)
	}
	e.summary.Store(&s)
}

// Plan checks this host, the peers and the domains, and gives each domain a peer. It does without a peer that fails.
func (e *Evacuation) Plan(ctx context.Context, peers []config.Peer) error {
	e.began = time.Now()
	defer e.publish()
	findings := doctor.Daemon(ctx, e.Config)
	if e.Show(findings); findings.Failed() {
		return errors.New("a check has failed, so nothing was started")
	}
	for _, peer := range peers {
		findings := doctor.Destination(ctx, e.Config, peer)
		if e.Show(findings); findings.Failed() {
			continue
		}
		answer, err := ask(ctx, e.Config, peer)
		if err != nil {
			e.Log.Warn("a peer is left out", "peer", peer.Name, "cause", err)
			continue
		}
		e.targets = append(e.targets, newTarget(peer, answer))
	}
	if len(e.targets) == 0 {
		return errors.New("no peer has passed its check, so nothing was started")
	}
	_, err := e.discover(ctx)
	return err
}

// discover plans for the active domains that are new. The largest go first, since they are the hardest to fit.
func (e *Evacuation) discover(ctx context.Context) (found bool, err error) {
	all, err := e.Config.Libvirt().Memories(ctx)
	slices.SortFunc(all, func(a, b virt.Memory) int {
		return cmp.Or(cmp.Compare(b.Size, a.Size), cmp.Compare(a.Domain, b.Domain))
	})
	for _, m := range all {
		if slices.ContainsFunc(e.guests, func(g *guest) bool { return g.Name == m.Domain && g.Status != Moved && g.Status != Gone }) {
			continue
		}
		g := &guest{Domain: Domain{Name: m.Domain, Size: m.Size, Status: Queued, AutoConverge: e.Config.AutoConverge, resident: m.Resident}, memory: m}
		e.guests, found = append(e.guests, g), true
		findings := doctor.Domain(ctx, e.Config, m)
		e.Show(findings)
		if i := slices.IndexFunc(findings, func(f doctor.Finding) bool { return f.Result == doctor.Fail }); i >= 0 {
			g.end(Left, findings[i].Detail+"; "+findings[i].Remedy)
		} else if !e.assign(g, func(*target) bool { return true }) {
			g.end(Left, noRoom(m))
		}
	}
	return found, err
}

// assign gives a guest the best eligible target, if there is one that it fits on.
func (e *Evacuation) assign(g *guest, eligible func(*target) bool) bool {
	best := choose(e.targets, g.memory, eligible)
	if best == nil {
		return false
	}
	if g.target != nil {
		g.target.release(g.memory)
	}
	best.reserve(g.memory)
	g.target, g.Peer = best, best.Name
	return true
}

// end is for a guest that has not moved.
func (g *guest) end(status, reason string) {
	if g.target != nil && status != Unknown {
		g.target.release(g.memory)
	}
	g.target, g.Status, g.Reason = nil, status, reason
}

type result struct {
	guest *guest
	err   error
}

// Run returns when no domain is queued or running. The end of ctx aborts the running ones.
func (e *Evacuation) Run(ctx context.Context) error {
	defer e.publish()
	results := make(chan result)
	for {
		e.dispatch(ctx, results)
		e.publish()
		if s := e.Summary(); s.Count(Queued)+s.Count(Running) == 0 {
			if ctx.Err() != nil {
				return nil
			}
			if found, err := e.discover(ctx); err != nil || !found { // a domain may have been started meanwhile
				return err
			}
		}
		select {
		case r := <-results:
			e.conclude(ctx, r.guest, r.err)
		case <-time.After(pollInterval):
		}
	}
}

func (e *Evacuation) running(counts func(*guest) bool) (n int) {
	for _, g := range e.guests {
		if g.Status == Running && counts(g) {
			n++
		}
	}
	return n
}

// dispatch starts the queued guests that there is room for.
func (e *Evacuation) dispatch(ctx context.Context, results chan<- result) {
	for _, g := range e.guests {
		switch {
		case g.Status != Queued:
		case ctx.Err() != nil:
			g.end(Left, "not started: "+context.Cause(ctx).Error())
		case e.running(func(*guest) bool { return true }) >= e.Config.Concurrency || time.Now().Before(g.notBefore):
		case e.hasRoomHere(ctx, g) && e.isIdle(ctx, g) && e.hasRoomThere(ctx, g):
			e.start(ctx, g, results)
		default:
			g.notBefore = time.Now().Add(lookInterval)
		}
	}
}

// waitOrLeave keeps a guest queued for a daemon that has been down since then, but not for ever.
func (g *guest) waitOrLeave(since *time.Time, cause error) {
	if since.IsZero() {
		*since = time.Now()
	}
	g.Reason = cause.Error()
	if time.Since(*since) > patience {
		g.end(Left, g.Reason)
	}
}

func (e *Evacuation) hasRoomHere(ctx context.Context, g *guest) bool {
	status, err := daemon.ReadStatus(ctx, e.Config.SocketDir)
	if err == nil && status.Draining {
		err = errors.New("this host's daemon is shutting down")
	}
	if err != nil {
		g.waitOrLeave(&e.daemonDown, err)
		return false
	}
	e.daemonDown = time.Time{}
	busy := e.running(func(*guest) bool { return true })
	for _, r := range status.Migrations {
		// One that waits its turn holds no place, and may wait long for a peer that this evacuation does not use.
		if r.Status == report.Running && !r.Waiting && e.running(func(own *guest) bool { return own.Name == r.Guest }) == 0 {
			busy++
		}
	}
	g.Reason = "this host is at its max-migrations"
	return busy < status.MaxMigrations
}

// isIdle is false for a domain in another job, such as a migration that a killed evacuation has left running.
func (e *Evacuation) isIdle(ctx context.Context, g *guest) bool {
	job, err := e.Config.Libvirt().Job(ctx, g.Name)
	if err != nil {
		if _, err := e.Config.Libvirt().Memory(ctx, g.Name); errors.Is(err, virt.ErrNoDomain) {
			g.end(Gone, "it is no longer active on this host")
			return false
		}
	}
	g.Reason = "it is in another job; `virsh domjobinfo` shows which"
	return !job.Active
}

// hasRoomThere turns to another peer if the guest's takes nothing.
func (e *Evacuation) hasRoomThere(ctx context.Context, g *guest) bool {
	takes := func(t *target) bool {
		e.refresh(ctx, t)
		return t.trouble == nil
	}
	if !takes(g.target) && !e.assign(g, takes) {
		g.waitOrLeave(&g.target.downSince, g.target.trouble)
		return false
	}
	g.Reason = g.Peer + " is at its max-migrations"
	return e.running(func(other *guest) bool { return other.target == g.target }) < g.target.room
}

func (e *Evacuation) refresh(ctx context.Context, t *target) {
	if time.Since(t.askedAt) < lookInterval {
		return
	}
	answer, err := ask(ctx, e.Config, t.Peer)
	if answer.Draining {
		err = fmt.Errorf("the daemon of %s is shutting down", t.Name)
	}
	t.askedAt, t.room, t.trouble = time.Now(), answer.Room, err
	if err == nil {
		t.downSince = time.Time{}
	}
}

func (e *Evacuation) start(ctx context.Context, g *guest, results chan<- result) {
	options := *e.Config
	options.AutoConverge = g.AutoConverge
	if g.memory.Defined { // or else it would be lost at its next shutdown, and this host could start it a second time
		options.Persistent, options.UndefineSource = true, true
	}
	move := NewMove(&options, g.Name, g.target.Peer, e.Log)
	move.atOnce = options.Concurrency
	move.stopsIfStuck = !g.AutoConverge && !options.Postcopy && options.Timeout == 0
	g.move, g.Status, g.Reason = move, Running, ""
	g.Tries++
	e.Log.Info("moving", "domain", g.Name, "peer", g.Peer, "try", g.Tries)
	go func() { results <- result{g, move.Run(ctx)} }()
}

// conclude decides what becomes of a guest whose try has ended.
func (e *Evacuation) conclude(ctx context.Context, g *guest, err error) {
	log := e.Log.With("domain", g.Name, "peer", g.Peer)
	if err == nil {
		g.Status = Moved
		log.Info("moved", "total_ms", g.move.Report().TotalMS)
		return
	}
	g.Status, g.Reason = Queued, err.Error()
	switch {
	case handover.IsUnknown(err):
		g.end(Unknown, err.Error())
	case errors.Is(err, virt.ErrNoDomain):
		g.end(Gone, "it is no longer active on this host")
	case ctx.Err() == nil && errors.Is(err, errNotConverging):
		g.AutoConverge = true
		log.Warn("the guest does not converge, so it is moved again with auto-converge, which slows it down until it has arrived")
	case ctx.Err() == nil && virt.MayPass(err) && g.failures+1 < maxTries:
		g.notBefore = time.Now().Add(backoff << g.failures)
		g.failures++
		failed := g.target
		failed.askedAt = time.Time{}
		e.assign(g, func(t *target) bool { return t != failed && t.trouble == nil })
		log.Warn("the migration has failed, and will be tried again", "cause", err)
	default:
		g.end(Left, err.Error())
		log.Error("the domain is left on this host", "cause", err)
	}
}
