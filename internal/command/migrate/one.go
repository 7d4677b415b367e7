package migrate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
)

// Single moves one domain to a peer.
type Single struct {
	*Move
	cluster *cluster
}

// NewSingle returns a move that has not been checked yet.
func NewSingle(c *config.Config, domain string, peer config.Peer, log *slog.Logger) *Single {
	way := route{localSite(c), peerSite(c, peer, c.DestinationURI)}
	return &Single{Move: newMove(&passage{route: way, domain: virt.Entry{Name: domain}, options: *c}, log)}
}

// Check returns what it has found. If a check fails, the move has ended.
func (s *Single) Check(ctx context.Context) (f doctor.Findings, err error) {
	c, name := s.from.config, s.domain.Name
	s.cluster, err = openCluster(ctx, c, s.log)
	if err == nil && slices.Contains(s.cluster.settlePending(ctx), name) {
		err = fmt.Errorf("%s has left this host already", name)
	} else if f = doctor.Migration(ctx, c, name, s.to.Peer); !f.Failed() && err == nil {
		f.Judge("domain "+name, s.checkPassage(ctx), s.warnings)
	}
	if f.Failed() {
		err = errors.New("a check has failed, so the migration was not started")
	}
	if err != nil {
		s.refuse(err)
	}
	return f, err
}

func (s *Single) checkPassage(ctx context.Context) error {
	memory, err := s.from.libvirt.Memory(ctx, s.domain.Name)
	if err != nil {
		return err
	}
	if job, _ := s.from.libvirt.Job(ctx, s.domain.Name); job.Active {
		return errBusy(job)
	}
	p, err := s.check(ctx, s.options, memory.UUID)
	if err != nil {
		return err
	}
	for _, target := range s.options.MigrateDisks {
		if !slices.ContainsFunc(p.domain.Disks, func(disk virt.Disk) bool { return disk.Target == target }) {
			return fmt.Errorf("it has no disk %s; `virsh domblklist %s` shows its disks", target, s.domain.Name)
		}
	}
	s.passage = p
	return nil
}

// Run is [Move.Run] for a move that has passed its checks. The definition takes its autostart along.
func (s *Single) Run(ctx context.Context) error {
	warning, err := s.cluster.send(ctx, s.Move, false)
	if warning != nil {
		s.log.Error("the domain has moved, but not all of it", "cause", warning)
	}
	return err
}

// send runs a move from this host, and keeps the journal. A warning is of a guest that has moved.
func (k *cluster) send(ctx context.Context, m *Move, evacuated bool) (warning, err error) {
	entry, before, err := k.noteDeparture(m.passage, evacuated)
	if err != nil {
		m.refuse(err)
		return nil, err
	}
	switch err = m.Run(ctx); {
	case err == nil: // an interrupt must not come between a definition and its autostart
		warning = k.settle(context.WithoutCancel(ctx), entry, m.to)
	case !handover.IsUnknown(err) && (entry.Pending || evacuated || before.Name != ""):
		_ = k.journal.Put(before) // an entry of a guest that is still here does no harm
	}
	return warning, err
}
