package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/daemon/journal"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// restore is the way back. Each peer's libvirt migrates its guests here, as this host's did on the way out.
type restore struct {
	*Batch
	// holdings has each site that has been asked, this host first.
	holdings []*holding
}

// holding is what a site has, or why that is not known.
type holding struct {
	*site
	domains []virt.Entry
	err     error
}

// PlanRestore finds the guests that evacuate has moved away, and checks each. Unless the run is dry, it lifts the cordon.
func (b *Batch) PlanRestore(ctx context.Context) error {
	defer b.publish()
	b.host.Restores = true
	if err := b.open(ctx); err != nil {
		return err
	}
	away, err := b.chosenEntries()
	if err != nil {
		return err
	} else if b.Config.Forget {
		return b.forget(away)
	}
	survey, err := b.here.survey(ctx, nil)
	if err == nil && !b.Config.DryRun {
		err = daemon.SetCordon(ctx, b.Config.SocketDir, false)
		b.host.Cordoned = b.host.Cordoned && err != nil
	}
	if err != nil {
		return err
	}
	r := &restore{Batch: b}
	b.targets, b.carry, b.discover = []*target{newTarget(b.here, survey)}, r.fetch, r.rediscover
	var guests []*guest
	for _, e := range away {
		guests = append(guests, r.plan(ctx, e))
	}
	b.add(ctx, guests)
	return nil
}

func (b *Batch) chosenEntries() ([]journal.Entry, error) {
	entries, err := b.journal.Entries()
	var known []string
	for _, e := range entries {
		known = append(known, e.Name)
	}
	entries = slices.DeleteFunc(entries, func(e journal.Entry) bool { return !e.IsAway() || !isChosen(b.Config, e.Name) })
	return entries, cmp.Or(err, checkChoice(b.Config, known, b.Log))
}

func (b *Batch) forget(entries []journal.Entry) error {
	b.discover = func(context.Context) (bool, error) { return false, nil }
	for _, e := range entries {
		if !b.Config.DryRun {
			if err := b.journal.Forget(e.UUID); err != nil {
				return err
			}
		}
		b.guests = append(b.guests, &guest{Domain: Domain{Name: e.Name, Peer: e.Peer, Status: Gone, Reason: "it is taken out of the record, and stays where it is"}})
	}
	return nil
}

// holdingOf asks a site only once.
func (r *restore) holdingOf(ctx context.Context, s *site) *holding {
	if i := slices.IndexFunc(r.holdings, func(h *holding) bool { return h.Name == s.Name }); i >= 0 {
		return r.holdings[i]
	}
	h := &holding{site: s}
	h.domains, h.err = s.libvirt.Entries(ctx)
	r.holdings = append(r.holdings, h)
	return h
}

// whereabouts is all that the sites have of one guest.
type whereabouts struct {
	// runsOn has two sites while it migrates.
	runsOn []*site
	// definedOn are those that have a definition and do not run it.
	definedOn []*site
	// isDefined and hasAutostart are of where it runs, and mayAutostart of any site.
	isDefined, hasAutostart, mayAutostart bool
	unasked                               []error
}

// locate looks on this host and where the guest went. It asks the other peers only if it does not run on either
// with its definition, since a large cluster always has a host that is down.
func (r *restore) locate(ctx context.Context, e journal.Entry) (w whereabouts) {
	sites := []*site{r.here}
	if first, err := r.siteOf(e); err == nil {
		sites = append(sites, first)
	}
	likely := len(sites)
	for _, peer := range r.Config.Cluster(ctx).Others {
		if !slices.ContainsFunc(sites, func(s *site) bool { return s.Name == peer.Name }) {
			sites = append(sites, peerSite(r.Config, peer, cmp.Or(peer.LibvirtURI, withHost(e.LibvirtURI, peer.Host()))))
		}
	}
	for i, s := range sites {
		if i >= likely && len(w.runsOn) > 0 && (w.isDefined || !e.Defined || len(w.definedOn) > 0) {
			break
		}
		w.add(r.holdingOf(ctx, s), e.UUID)
	}
	return w
}

func (w *whereabouts) add(h *holding, uuid string) {
	if h.err != nil {
		w.unasked = append(w.unasked, fmt.Errorf("%s does not answer: %w", h.Name, h.err))
	}
	i := slices.IndexFunc(h.domains, func(d virt.Entry) bool { return d.UUID == uuid })
	if i < 0 {
		return
	}
	d := h.domains[i]
	w.mayAutostart = w.mayAutostart || d.Autostart
	if d.Active {
		w.runsOn, w.isDefined, w.hasAutostart = append(w.runsOn, h.site), d.Defined, d.Autostart
	} else {
		w.definedOn = append(w.definedOn, h.site)
	}
}

// plan returns a guest that is queued, or says why it is not.
func (r *restore) plan(ctx context.Context, e journal.Entry) *guest {
	w := r.locate(ctx, e)
	g := newGuest(r.here, virt.Memory{Domain: e.Name, UUID: e.UUID}, *r.Config)
	g.Peer, g.Autostart = e.Peer, autostartOf(e, w)
	isHere := func(s *site) bool { return s.isLocal }
	switch {
	case len(w.runsOn) == 1 && w.runsOn[0].isLocal && r.isMigrating(ctx, e.Name):
		g.end(Left, errors.New("it is in a migration; wait for that to end"))
	case len(w.runsOn) == 1 && w.runsOn[0].isLocal,
		len(w.runsOn) == 0 && len(w.definedOn) == 1 && w.definedOn[0].isLocal && len(w.unasked) == 0:
		g.Status = Home
		if !r.Config.DryRun {
			r.warn(g, r.welcome(ctx, e, w))
		}
	case len(w.runsOn) > 0:
		if err := r.planMove(ctx, g, e, w.runsOn[len(w.runsOn)-1]); errors.Is(err, errVisited) {
			r.drop(g, e, err)
		} else if err != nil {
			g.end(Left, err)
		}
	case len(w.unasked) > 0:
		g.end(Left, fmt.Errorf("it runs on no host that answers, and %w", together(w.unasked)))
	case len(w.definedOn) > 0:
		at := slices.DeleteFunc(w.definedOn, isHere)[0].Name
		g.Peer = at
		g.end(Left, advice.With(fmt.Errorf("it is shut off on %s", at), "start it there, or leave it there with `restore --forget --only %s`", e.Name))
	default:
		r.drop(g, e, errors.New("no host has it any more"))
	}
	return g
}

func (r *restore) isMigrating(ctx context.Context, name string) bool {
	job, _ := r.here.libvirt.Job(ctx, name)
	return job.Active && job.Kind == virt.KindMigration
}

// autostartOf lets the operator's last word hold on the host that evacuate has given the autostart to.
// Elsewhere, a migration by other means has dropped it.
func autostartOf(e journal.Entry, w whereabouts) bool {
	if !e.Pending && w.isDefined && len(w.runsOn) == 1 && w.runsOn[0].Name == e.Peer {
		return w.hasAutostart
	}
	return e.Autostart || w.mayAutostart
}

// drop ends a guest that no later run is to look for.
func (r *restore) drop(g *guest, e journal.Entry, reason error) {
	g.end(Gone, reason)
	if !r.Config.DryRun {
		r.warn(g, r.journal.Forget(e.UUID))
	}
}

func (r *restore) warn(g *guest, warning error) {
	if warning != nil {
		g.Warnings, r.host.incomplete = append(g.Warnings, warning.Error()), true
	}
}

var errVisited = errors.New("it was here only while that host was emptied")

// planMove readies a guest that runs at a site. The way back copies the disks that the way out did.
func (r *restore) planMove(ctx context.Context, g *guest, e journal.Entry, from *site) error {
	g.from, g.Peer = from, from.Name
	absence, err := from.ask(ctx, rdmaproto.Hello{GuestUUID: e.UUID})
	if err != nil {
		return err
	} else if absence.Left.Before(e.Left) && absence.Returned.After(e.Left) {
		return fmt.Errorf("%s has restored it, and %w", from.Name, errVisited)
	}
	domains := r.holdingOf(ctx, from).domains
	g.Name = domains[slices.IndexFunc(domains, func(d virt.Entry) bool { return d.UUID == e.UUID })].Name
	if g.memory, err = from.libvirt.Memory(ctx, g.Name); err != nil {
		return err
	}
	g.Size, g.resident = g.memory.Size, g.memory.Resident
	o := &g.options
	o.DefinitionIsDefault, o.Unsafe = true, o.Unsafe || e.Unsafe
	copiesAll := len(o.MigrateDisks) == 0 && (o.CopyStorageAll || o.CopyStorageInc)
	if !copiesAll && len(e.Disks) > 0 {
		o.MigrateDisks = slices.Concat(o.MigrateDisks, e.Disks)
		o.CopyStorageInc = o.CopyStorageInc || e.Incremental && !o.CopyStorageAll
	}
	return nil
}

// fetch runs a move to this host, and keeps the journal.
func (r *restore) fetch(ctx context.Context, m *Move) (warning, err error) {
	// This runs beside the batch's own goroutine, so it keeps its own holdings.
	r = &restore{Batch: r.Batch}
	e, err := r.journal.Find(m.domain.UUID)
	if err == nil {
		e.Name, e.Autostart, e.Pending = m.domain.Name, autostartOf(e, r.locate(ctx, e)), true
		err = r.journal.Put(e)
	}
	if err != nil {
		m.refuse(err)
		return nil, err
	}
	if err := m.Run(ctx); err != nil {
		return nil, err
	}
	ctx = context.WithoutCancel(ctx) // an interrupt must not come between a definition and its autostart
	r.holdings = nil
	return r.welcome(ctx, e, r.locate(ctx, e)), nil
}

// welcome gives a guest that is back its definition, here and nowhere else, and then its autostart. Each step may be repeated.
func (r *restore) welcome(ctx context.Context, e journal.Entry, w whereabouts) error {
	elsewhere := slices.DeleteFunc(slices.Clone(w.definedOn), func(s *site) bool { return s.isLocal })
	e.Autostart, e.Pending = autostartOf(e, w), true
	if err := r.journal.Put(e); err != nil {
		return err
	}
	if isDefined := w.isDefined || len(elsewhere) < len(w.definedOn); !isDefined && len(elsewhere) > 0 {
		// A plain `virsh migrate` has taken the guest on, and left its definition behind.
		description, err := elsewhere[0].libvirt.Definition(ctx, e.Name)
		if err == nil {
			err = r.here.libvirt.Define(ctx, description)
		}
		if err != nil {
			return fmt.Errorf("its definition is still on %s: %w", elsewhere[0].Name, err)
		}
	} else if !isDefined && e.Defined && len(w.unasked) > 0 {
		return fmt.Errorf("it is not defined here, and %w", together(w.unasked))
	} else if !isDefined && e.Defined {
		return cmp.Or(r.journal.Forget(e.UUID), fmt.Errorf("it was undefined while it was away; to keep it, run `virsh dumpxml --inactive %[1]s > FILE` and `virsh define FILE`", e.Name))
	}
	for _, s := range elsewhere {
		if err := s.libvirt.Undefine(ctx, e.Name); err != nil && !errors.Is(err, virt.ErrNoDomain) {
			return fmt.Errorf("it is defined on %s too: %w", s.Name, err)
		}
	}
	e.Returned = time.Now()
	return r.settle(ctx, e, r.here)
}

// rediscover looks again for the guests that had gone from where they were, as one does whose migration an interrupted run has left running.
func (r *restore) rediscover(ctx context.Context) (found bool, err error) {
	r.holdings = nil
	var again []*guest
	for _, g := range slices.Clone(r.guests) {
		if g.Status != Gone || g.Reason != errGone.Error() {
			continue
		}
		e, err := r.journal.Find(g.memory.UUID)
		if err != nil {
			return false, err
		}
		r.guests = slices.DeleteFunc(r.guests, func(other *guest) bool { return other == g })
		again = append(again, r.plan(ctx, e))
	}
	r.add(ctx, again)
	return len(again) > 0, nil
}
