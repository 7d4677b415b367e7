package qmp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	defaultBandwidth = 128 << 20
	limitsInterval   = 200 * time.Millisecond
)

// What rules out multifd, in some release of QEMU. With dirty-bitmaps, 7.2 and 10.0
// accept it, and then fail once postcopy has begun.
var notWithMultifd = []string{"xbzrle", "compress", "block", "postcopy-ram", "dirty-bitmaps", "x-colo"}

// Wishes are what to add to the source's settings.
type Wishes struct {
	// Channels is the number of multifd channels, and 1 for none. At 0, the user's
	// choice stands if there is one, and DefaultChannels applies otherwise.
	Channels, DefaultChannels int
	ReturnPath                bool
	// TLSHostname is for QEMU's own TLS, which cannot take it from a unix socket.
	TLSHostname string
}

// Progress is the state of an outgoing migration.
type Progress struct {
	Pass      int
	DirtyRate uint64 // bytes a second
	// Remaining is how many bytes of memory the present pass has left.
	Remaining uint64
	// Paused means that the guest was not running before switchover.
	Paused bool
	// Switchover means that QEMU has stopped the guest for the last pass.
	Switchover bool
	// Postcopy means that QEMU has given the guest up to the destination.
	Postcopy bool
}

// Limits are the parameters that QEMU's user may change while it migrates.
type Limits struct {
	Downtime time.Duration
	// Bandwidth is in bytes a second, and 0 for no limit.
	Bandwidth uint64
}

// Outgoing is a migration from the monitor's QEMU. One goroutine at a time may use it.
type Outgoing struct {
	monitor  *Monitor
	current  Settings
	undo     Settings
	started  bool
	stops    int // how often the guest had been stopped at the start
	progress Progress
	limits   Limits
	limitsAt time.Time // when they were read
}

// Outgoing checks that QEMU can start a migration, and reads its settings.
func (m *Monitor) Outgoing(ctx context.Context) (*Outgoing, error) {
	o := &Outgoing{monitor: m}
	info, err := m.migration(ctx)
	if err != nil {
		return nil, err
	}
	if !info.idle() {
		return nil, fmt.Errorf("the source QEMU is in a migration already (%s); wait for it, or use migrate_cancel", info.Status)
	}
	state, err := m.runState(ctx)
	if err != nil {
		return nil, err
	}
	if state == "inmigrate" || state == "postmigrate" {
		return nil, fmt.Errorf("the source QEMU has no guest to send: its state is %s", state)
	}
	o.noteState(state)
	if o.current, err = m.Settings(ctx); err != nil {
		return nil, err
	}
	if o.current.Capabilities["background-snapshot"] {
		return nil, errors.New("the source QEMU has the capability background-snapshot on, which would leave the guest running on both hosts; turn it off")
	}
	return o, nil
}

// Configure applies the wishes, and returns what the destination must match.
func (o *Outgoing) Configure(ctx context.Context, w Wishes) (Settings, error) {
	has, is := o.current.Capabilities, o.current.Parameters
	changes := Settings{map[string]bool{"events": true}, map[string]any{}}
	if w.ReturnPath {
		changes.Capabilities["return-path"] = true
	}
	channels := w.Channels
	if channels == 0 && !has["multifd"] {
		channels = w.DefaultChannels
	}
	if channels == 1 {
		changes.Capabilities["multifd"] = false
	} else if channels > 1 && (has["multifd"] || !slices.ContainsFunc(notWithMultifd, func(c string) bool { return has[c] })) {
		changes.Capabilities["multifd"], changes.Parameters["multifd-channels"] = true, float64(channels)
	}
	// A zero page in a multifd packet does not clear what the destination held
	// before. The proxy mends that only in blocks that it places, so it must not
	// bring it upon a user who has not chosen multifd.
	if changes.Capabilities["multifd"] && !has["multifd"] && is["zero-page-detection"] == "multifd" {
		changes.Parameters["zero-page-detection"] = "legacy"
	}
	if has["zero-copy-send"] { // only TCP sockets have it
		changes.Capabilities["zero-copy-send"] = false
	}
	if is["max-bandwidth"] == float64(defaultBandwidth) {
		changes.Parameters["max-bandwidth"] = 0.0
	}
	if credentials, _ := is["tls-creds"].(string); credentials != "" && is["tls-hostname"] == "" {
		changes.Parameters["tls-hostname"] = w.TLSHostname
	}

	o.undo = o.current.only(changes.names())
	maps.Copy(has, changes.Capabilities)
	maps.Copy(is, changes.Parameters)
	err := o.monitor.apply(ctx, changes)
	if err == nil {
		err = o.readLimits(ctx)
	}
	return o.current.only(sharedCapabilities, sharedParameters), err
}

// Limits returns them as Configure or Follow has last read them.
func (o *Outgoing) Limits() Limits { return o.limits }

func (o *Outgoing) readLimits(ctx context.Context) error {
	var limits struct {
		DowntimeMS   int64  `json:"downtime-limit"`
		MaxBandwidth uint64 `json:"max-bandwidth"`
	}
	if err := o.monitor.Execute(ctx, "query-migrate-parameters", nil, &limits); err != nil {
		return err
	}
	o.limits = Limits{time.Duration(limits.DowntimeMS) * time.Millisecond, limits.MaxBandwidth}
	o.limitsAt = time.Now()
	return nil
}

// Start starts the migration to a URI.
func (o *Outgoing) Start(ctx context.Context, uri string) error {
	o.started, o.stops = true, o.monitor.stopCount()
	return o.monitor.Execute(ctx, "migrate", map[string]string{"uri": uri}, nil)
}

// StoppedAt returns when the guest stopped, or zero if it has not since it last
// ran. It asks QEMU nothing, and any goroutine may call it.
func (o *Outgoing) StoppedAt() time.Time {
	o.monitor.mu.Lock()
	defer o.monitor.mu.Unlock()
	return o.monitor.stoppedAt
}

// Follow reports progress until the migration has completed or cannot.
func (o *Outgoing) Follow(ctx context.Context, report func(Progress)) error {
	return o.monitor.watch(ctx, func() (bool, error) {
		info, err := o.look(ctx)
		if err == nil && !o.progress.Switchover && !info.idle() && time.Since(o.limitsAt) > limitsInterval {
			err = o.readLimits(ctx)
		}
		if err != nil {
			return false, err
		}
		report(o.progress)
		return info.Status == "completed", info.failure()
	})
}

func (o *Outgoing) look(ctx context.Context) (migrationInfo, error) {
	info, err := o.monitor.migration(ctx)
	if err != nil {
		return info, err
	}
	p := &o.progress
	p.Postcopy = p.Postcopy || info.postcopy()
	if info.RAM.Pass > 0 {
		p.Pass, p.DirtyRate, p.Remaining = info.RAM.Pass, info.RAM.DirtyPages*info.RAM.PageSize, info.RAM.Remaining
	}
	if info.Status == "completed" {
		p.Switchover = true
		return info, nil
	}
	// A QEMU that has failed and resumed the guest shows no sign of how far it had come.
	if info.failure() != nil && o.monitor.stopCount() > o.stops && o.StoppedAt().IsZero() {
		p.Switchover, p.Paused = true, false
	}
	state, err := o.monitor.runState(ctx)
	if err == nil {
		o.noteState(state)
	}
	return info, err
}

func (o *Outgoing) noteState(state string) {
	if state == "finish-migrate" || state == "postmigrate" {
		o.progress.Switchover = true
	} else if !o.progress.Switchover {
		o.progress.Paused = state != "running" && state != "suspended"
	}
}

// Progress asks QEMU how far the migration is.
func (o *Outgoing) Progress(ctx context.Context) (Progress, error) {
	if !o.started {
		return o.progress, nil
	}
	_, err := o.look(ctx)
	return o.progress, err
}

// ErrPostcopy means that the guest cannot be taken back.
var ErrPostcopy = errors.New("postcopy has begun")

// Undo ends a failed migration, and puts QEMU's settings back. With resume, the
// guest runs on if it was running; without, it is left paused. It never cancels
// postcopy, and returns [ErrPostcopy] instead.
func (o *Outgoing) Undo(ctx context.Context, resume bool) error {
	m := o.monitor
	var state string
	if o.started {
		if err := m.watch(ctx, func() (bool, error) {
			info, err := o.look(ctx)
			switch {
			case err != nil:
				return false, err
			case o.progress.Postcopy:
				return true, ErrPostcopy
			case info.Status == postcopyDevice: // it cannot be cancelled, and fails once its stream does
				return false, nil
			case !info.idle():
				return false, m.Execute(ctx, "migrate_cancel", nil, nil)
			}
			// QEMU settles the guest's state a moment after the migration's.
			state, err = m.runState(ctx)
			return err == nil && state != "finish-migrate", err
		}); err != nil {
			return err
		}
	}
	var err error
	if !resume && state == "running" {
		err = m.Execute(ctx, "stop", nil, nil)
	} else if resume && state == "postmigrate" && !o.progress.Paused {
		err = m.Execute(ctx, "cont", nil, nil)
	}
	if o.started {
		if busy := m.awaitCleanUp(ctx); busy != nil {
			return errors.Join(err, busy)
		}
	}
	return errors.Join(err, m.apply(ctx, o.undo))
}

// awaitCleanUp waits for the true end of a migration, whose status says so
// earlier. If multifd is turned off in between, QEMU skips a part of its
// clean-up and aborts, with the guest. The last step takes it off the yank list.
func (m *Monitor) awaitCleanUp(ctx context.Context) error {
	err := m.watch(ctx, func() (bool, error) {
		type instance struct{ Type string }
		var instances []instance
		err := m.Execute(ctx, "query-yank", nil, &instances)
		return err == nil && !slices.Contains(instances, instance{"migration"}), err
	})
	if err != nil {
		return fmt.Errorf("QEMU has not let go of the migration, so its settings stay: %w", err)
	}
	return nil
}
