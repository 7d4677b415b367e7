package migrate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/daemon/journal"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
)

// libvirt drops a domain's autostart with its definition at the source, and sets none at the destination.
// The journal holds it meanwhile, so that the next command can finish what an interrupted one has begun.

// cluster is this host and its peers, with this host's journal.
type cluster struct {
	config  *config.Config
	log     *slog.Logger
	here    *site
	journal journal.Journal
}

func openCluster(ctx context.Context, c *config.Config, log *slog.Logger) (*cluster, error) {
	status, err := daemon.ReadStatus(ctx, c.SocketDir)
	if err != nil {
		return nil, err
	}
	k := &cluster{config: c, log: log, here: localSite(c), journal: journal.In(status.StateDir)}
	_, err = k.journal.Entries()
	return k, err
}

// siteOf returns the peer that a guest went to, as it was reached then.
func (k *cluster) siteOf(e journal.Entry) (*site, error) {
	peer, err := k.config.PeerNamed(e.Peer)
	if err != nil {
		return nil, err
	}
	if peer.LibvirtURI != "" {
		return peerSite(k.config, peer, ""), nil
	}
	return peerSite(k.config, peer, e.LibvirtURI), nil
}

// noteDeparture is called before each try. It returns the entry that it has replaced.
func (k *cluster) noteDeparture(p *passage, evacuated bool) (entry, before journal.Entry, err error) {
	if before, err = k.journal.Find(p.domain.UUID); err != nil {
		return entry, before, err
	}
	before.UUID = p.domain.UUID
	entry = journal.Entry{
		Name: p.domain.Name, UUID: p.domain.UUID, Peer: p.to.Name, LibvirtURI: p.to.LibvirtURI, Left: time.Now(), Evacuated: evacuated,
		Defined: p.domain.Defined, Autostart: p.domain.Autostart && p.movesDefinition(),
		Disks: p.disks, Incremental: p.options.CopyStorageInc, Unsafe: p.options.Unsafe,
	}
	entry.Pending = entry.Autostart
	if !entry.Pending && !evacuated && before.Name == "" { // a plain migration needs no state-dir
		return entry, before, nil
	}
	return entry, before, k.journal.Put(entry)
}

// settle gives a guest that is defined at a site the autostart of its entry.
func (k *cluster) settle(ctx context.Context, e journal.Entry, at *site) error {
	if !e.Pending {
		return nil
	}
	if e.Autostart {
		if err := at.libvirt.SetAutostart(ctx, e.Name); err != nil {
			return fmt.Errorf("its autostart is not set on %s: %w; run this command again, or `virsh autostart %s` there", at.Name, err, e.Name)
		}
	}
	e.Pending = false
	return k.journal.Put(e)
}

// settlePending finishes the migrations whose commands have been interrupted. It returns the names of those that it has found at a peer.
func (k *cluster) settlePending(ctx context.Context) (settled []string) {
	entries, _ := k.journal.Entries() // openCluster has read them
	for _, e := range slices.DeleteFunc(entries, func(e journal.Entry) bool { return !e.Pending }) {
		at, err := k.definedAt(ctx, e)
		if at != nil {
			err = k.settle(ctx, e, at)
		}
		if err != nil {
			k.log.Warn("a domain may have lost its autostart in an interrupted migration", "domain", e.Name, "cause", err)
		} else if at != nil && !at.isLocal {
			k.log.Info("set the autostart of a domain whose migration was interrupted", "domain", e.Name, "peer", at.Name)
			settled = append(settled, e.Name)
		}
	}
	return settled
}

// definedAt returns this host or the entry's peer, whichever has the definition. It returns nil while a migration may still move that.
func (k *cluster) definedAt(ctx context.Context, e journal.Entry) (*site, error) {
	at := k.here
	found, err := at.libvirt.Entry(ctx, e.UUID)
	if errors.Is(err, virt.ErrNoDomain) {
		if at, err = k.siteOf(e); err == nil {
			found, err = at.libvirt.Entry(ctx, e.UUID)
		}
	}
	if errors.Is(err, virt.ErrNoDomain) && !e.Evacuated { // it has gone on, and no restore will look for it
		return nil, errors.Join(fmt.Errorf("it is no longer on %s; see to its autostart where it is now", e.Peer), k.journal.Forget(e.UUID))
	} else if err != nil || !found.Defined {
		return nil, err
	}
	if job, _ := at.libvirt.Job(ctx, e.Name); job.Active && job.Kind == virt.KindMigration {
		return nil, nil
	}
	return at, nil
}
