package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// target is a site that takes guests.
type target struct {
	*site
	// These are what is left for the batch's guests, in bytes. Unpromised is below zero where the host is overcommitted.
	available, unpromised, huge int64

	// What it has last said.
	askedAt time.Time
	room    int
	trouble error
}

func newTarget(s *site, survey rdmaproto.Answer) *target {
	return &target{site: s, available: int64(survey.FreeMemory), unpromised: int64(survey.UnpromisedMemory), huge: int64(survey.FreeHugeMemory)}
}

// book takes a guest's memory off what is left, or with a count of -1 gives it back.
func (t *target) book(m virt.Memory, count int64) {
	if m.HugePages {
		t.huge -= count * int64(m.Size)
		return
	}
	t.available -= count * int64(m.Resident)
	t.unpromised -= count * int64(m.Size)
}

func (t *target) spareFor(m virt.Memory) int64 {
	if m.HugePages {
		return t.huge
	}
	return t.unpromised
}

// holds says why a guest does not fit. It needs what it has now in order to arrive, and may grow to its size.
func (t *target) holds(m virt.Memory, overcommit bool) error {
	lacks := func(need uint64, left int64, what, remedy string) error {
		return advice.With(fmt.Errorf("%s has %s of %s, and it needs %s", t.Name, humanize.IBytes(uint64(max(0, left))), what, humanize.IBytes(need)), "%s", remedy)
	}
	switch {
	case m.HugePages && t.huge < int64(m.Size):
		return lacks(m.Size, t.huge, "huge pages left", "free some")
	case m.HugePages:
	case t.available < int64(m.Resident):
		return lacks(m.Resident, t.available, "memory left", "free some")
	case t.unpromised < int64(m.Size) && !overcommit:
		return lacks(m.Size, t.unpromised, "memory that no guest may use yet", "free some, or give --overcommit")
	}
	return nil
}

// ranked returns the targets with the most memory to spare first.
func ranked(targets []*target, m virt.Memory) []*target {
	return slices.SortedStableFunc(slices.Values(targets), func(a, b *target) int { return cmp.Compare(b.spareFor(m), a.spareFor(m)) })
}

// assign gives a guest the best target that it passes the checks for, or says why each is out. The
// target that has last failed it comes last. The error matches errPassing if one may yet take it.
func (b *Batch) assign(ctx context.Context, g *guest) error {
	g.release()
	targets := ranked(b.targets, g.memory)
	if i := slices.Index(targets, g.failedAt); i >= 0 {
		targets = append(slices.Delete(targets, i, i+1), g.failedAt)
	}
	var faults []error
	for _, t := range targets {
		err := cmp.Or(g.refusedBy[t], b.refresh(ctx, t), t.holds(g.memory, b.Config.Overcommit))
		if err == nil {
			g.passage, err = route{g.from, t.site}.check(ctx, g.options, g.memory.UUID)
		}
		if errors.As(err, new(refusal)) || errors.Is(err, virt.ErrNoDomain) {
			return err
		} else if err != nil {
			faults = append(faults, err)
			continue
		}
		t.book(g.memory, 1)
		g.target, g.checkedAt = t, time.Now()
		g.Peer, g.Disks, g.Warnings = g.passage.peer().Name, g.passage.disks, g.passage.warnings
		g.Autostart = g.Autostart || g.passage.domain.Autostart
		return nil
	}
	if errors.Is(errors.Join(faults...), errPassing) {
		return passing{together(faults)}
	}
	return together(faults)
}

// refresh says why a target takes no guest now.
func (b *Batch) refresh(ctx context.Context, t *target) error {
	if time.Since(t.askedAt) < lookInterval {
		return t.trouble
	}
	answer, err := t.standing(ctx)
	switch {
	case err != nil:
		err = passing{err}
	case answer.Draining:
		err = passing{fmt.Errorf("the daemon of %s is shutting down", t.Name)}
	case answer.Cordoned && (!t.isLocal || !b.Config.DryRun): // a real restore lifts this host's cordon first
		err = advice.With(fmt.Errorf("%s is cordoned", t.Name), "run `qrdma-proxy uncordon` or `restore` there")
	}
	t.askedAt, t.room, t.trouble = time.Now(), answer.Room, err
	return err
}
