package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// This file keeps the kernel's rules in step with the settings, from boot to the package's removal.

// guardMark is an empty file that exists while the last valid settings have asked for the guard.
// The unit's folder beats state-dir, since a fault in the settings can hide that key too.
func guardMark(c *config.Config) string {
	if dir := os.Getenv("STATE_DIRECTORY"); dir != "" {
		return filepath.Join(dir, "guard")
	}
	return stateFile(c, "guard")
}

func wasGuarded(c *config.Config) bool { return state.IsMarked(guardMark(c)) }

func setGuardMark(c *config.Config, guarded bool) error { return state.Mark(guardMark(c), guarded) }

func rulesOf(c *config.Config) redirect.Rules {
	rules := redirect.Rules{Ports: c.RedirectPorts, Users: []uint32{0}, Guard: c.RequireEncryption}
	rules.Dedicated, rules.Narrow = c.Platform == config.QEMU, c.Platform != config.Libvirt
	if qemu, err := lookUpOwner(c.QEMUUser(), ""); err == nil {
		rules.Users = slices.Compact(append(rules.Users, uint32(qemu.uid)))
	}
	return rules
}

// Guard puts the guard in force if the settings ask for it, and says whether they do. Settings that
// have a fault may have lost just those lines, so the last valid ones count too.
func Guard(c *config.Config, faulty bool) (guarded bool, err error) {
	if wanted := c.Redirect && c.RequireEncryption || faulty && wasGuarded(c); !wanted {
		return false, nil
	}
	return true, redirect.LoadGuard(rulesOf(c))
}

// Lift removes the guard, and all else that the redirect has left in the kernel.
func Lift(c *config.Config) error {
	if err := redirect.Lift(); err != nil {
		return err
	}
	return setGuardMark(c, false)
}

// configureRedirect returns once the kernel's rules follow the settings.
func (d *Daemon) configureRedirect(s *settings) error {
	if !s.Redirect {
		return d.endRedirect(s)
	}
	if err := setGuardMark(s.Config, s.RequireEncryption); err != nil {
		d.log.Warn("cannot note that the guard is on, so a typo in the settings could keep it from being loaded at boot", "cause", err)
	}
	if r := d.redirect.Load(); r != nil {
		return r.Configure(rulesOf(s.Config))
	}
	return d.startRedirect(s)
}

func (d *Daemon) startRedirect(s *settings) error {
	r, err := redirect.Start(rulesOf(s.Config), redirect.Handlers{Held: d.takeOver, Refused: d.noteReset, Log: d.log})
	if err != nil {
		return err
	}
	d.redirect.Store(r)
	d.refresh(false)
	if r.Missed > 0 {
		d.refuse(d.newLive(nil, report.NewID(), report.Source, "", platform.Guest{}), advice.With(
			fmt.Errorf("while the daemon was not running, the guard reset %d connections of migrations in the clear", r.Missed),
			"the platform's log names the guests; migrate them again"))
	}
	return nil
}

// endRedirect also removes what an earlier run has left. Connections that have come by the redirect
// need its route, so that goes only when the daemon stops.
func (d *Daemon) endRedirect(s *settings) error {
	if r := d.redirect.Load(); r != nil {
		return errors.Join(r.Configure(redirect.Rules{Ports: s.RedirectPorts, Idle: true}), setGuardMark(s.Config, false))
	}
	if wasGuarded(s.Config) {
		return Lift(s.Config)
	}
	return nil
}

func (d *Daemon) closeRedirect() {
	if r := d.redirect.Swap(nil); r != nil {
		if err := r.Close(); err != nil {
			d.log.Error("cannot end the redirect", "cause", err)
		}
	}
}
