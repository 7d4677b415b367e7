package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
)

// PlanEvacuation checks this host, the peers and the domains, and gives each domain a peer. It does without
// a peer that fails. Unless the run is dry or takes only some domains, it cordons the host.
func (b *Batch) PlanEvacuation(ctx context.Context, peers []config.Peer) error {
	defer b.publish()
	if err := b.open(ctx); err != nil {
		return err
	}
	if err := b.checkDomains(ctx); err != nil {
		return err
	}
	for _, peer := range peers {
		b.addPeer(ctx, peerSite(b.Config, peer, b.Config.DestinationURI))
	}
	if len(b.targets) == 0 {
		return errors.New("no peer has passed its check, so nothing was started")
	}
	if !b.Config.DryRun && len(b.Config.Only)+len(b.Config.Except) == 0 {
		if err := Cordon(ctx, b.Config, b.Log); err != nil {
			return err
		}
		b.host.Cordoned = true
	}
	b.carry = func(ctx context.Context, m *Move) (warning, err error) { return b.send(ctx, m, true) }
	b.discover = b.discoverHere
	_, err := b.discover(ctx)
	return err
}

// checkDomains checks the choice among them, and names those that do not run.
func (b *Batch) checkDomains(ctx context.Context) error {
	domains, err := b.here.libvirt.Entries(ctx)
	if err != nil {
		return err
	}
	away, _ := b.journal.Entries() // a repeated run names the domains that the first has moved
	var known []string
	for _, e := range away {
		known = append(known, e.Name)
	}
	for _, d := range domains {
		known = append(known, d.Name)
		if d.Active || !isChosen(b.Config, d.Name) {
			continue
		}
		b.host.ShutOff = append(b.host.ShutOff, ShutOff{d.Name, d.Autostart})
		if d.Autostart {
			b.Show(doctor.Findings{{
				Check: "domain " + d.Name, Result: doctor.Warn, Detail: "it is shut off and has autostart, so it boots here when libvirt starts after the reboot",
				Remedy: fmt.Sprintf("run `virsh autostart --disable %s` for the time of the maintenance, or start it so that it moves", d.Name),
			}})
		}
	}
	slices.SortFunc(b.host.ShutOff, func(a, b ShutOff) int { return cmp.Compare(a.Name, b.Name) })
	return checkChoice(b.Config, known, b.Log)
}

func (b *Batch) addPeer(ctx context.Context, s *site) {
	findings := doctor.Destination(ctx, b.Config, s.Peer)
	if !findings.Failed() {
		survey, err := s.survey(ctx, nil)
		findings.Judge("peer "+s.Name, err, nil)
		if err == nil {
			b.targets = append(b.targets, newTarget(s, survey))
		}
	}
	b.Show(findings)
}

// discoverHere plans for the active domains that are new, since one may have been started meanwhile.
func (b *Batch) discoverHere(ctx context.Context) (found bool, err error) {
	if !b.Config.DryRun {
		b.settlePending(ctx)
	}
	all, err := b.here.libvirt.Memories(ctx)
	var guests []*guest
	for _, m := range all {
		isKnown := func(g *guest) bool { return g.Name == m.Domain && g.Status != Moved && g.Status != Gone }
		if !isChosen(b.Config, m.Domain) || slices.ContainsFunc(b.guests, isKnown) {
			continue
		}
		g := newGuest(b.here, m, *b.Config)
		g.options.DefinitionIsDefault = true // or else this host could start a defined domain a second time
		guests = append(guests, g)
		findings := doctor.Domain(ctx, b.Config, m)
		b.Show(findings)
		if i := slices.IndexFunc(findings, func(f doctor.Finding) bool { return f.Result == doctor.Fail }); i >= 0 {
			g.end(Left, errors.New(findings[i].Detail+"; "+findings[i].Remedy))
		}
	}
	b.add(ctx, guests)
	return len(guests) > 0, err
}

// Cordon has this host refuse new guests.
func Cordon(ctx context.Context, c *config.Config, log *slog.Logger) error {
	if err := daemon.SetCordon(ctx, c.SocketDir, true); err != nil {
		return fmt.Errorf("cordon this host: %w", err)
	}
	status, err := daemon.ReadStatus(ctx, c.SocketDir)
	var system unix.Statfs_t
	if err == nil && unix.Statfs(status.StateDir, &system) == nil && system.Type == unix.TMPFS_MAGIC {
		log.Warn("the cordon and the record of the guests will not outlive a reboot, since the daemon's state-dir is in memory; set it to a folder on a disk", "state-dir", status.StateDir)
	}
	return nil
}
