package qmp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Incoming is a migration to the monitor's QEMU.
type Incoming struct{ monitor *Monitor }

// Incoming checks that QEMU was started with -incoming defer, and still waits.
func (m *Monitor) Incoming(ctx context.Context) (*Incoming, error) {
	if err := m.checkDeferred(ctx); err != nil {
		return nil, err
	}
	return &Incoming{m}, nil
}

func (m *Monitor) checkDeferred(ctx context.Context) error {
	state, err := m.runState(ctx)
	if err != nil {
		return err
	}
	if state != "inmigrate" {
		return fmt.Errorf("the destination QEMU is not waiting for a migration: its state is %s; start it with -incoming defer", state)
	}
	info, err := m.migration(ctx)
	if err == nil && (len(info.Addresses) > 0 || !info.idle()) {
		return errors.New("the destination QEMU listens for a migration already; start it with -incoming defer, or use --to")
	}
	return err
}

// Listen gives QEMU the source's settings, and has it listen on a URI. QEMU will
// not run the guest before Resume.
func (in *Incoming) Listen(ctx context.Context, source Settings, uri string) error {
	m := in.monitor
	// A guest may have come by another way since Incoming, and must not be stopped.
	if err := m.checkDeferred(ctx); err != nil {
		return err
	}
	own, err := m.settings(ctx)
	if err != nil {
		return err
	}
	source = source.only(sharedCapabilities, sharedParameters)
	for _, name := range slices.Sorted(maps.Keys(source.Capabilities)) {
		if _, known := own.Capabilities[name]; !known && source.Capabilities[name] {
			return fmt.Errorf("the source QEMU has the capability %s on, which the destination QEMU lacks; turn it off", name)
		}
	}
	source = source.only(own.names())
	source.Capabilities["events"], source.Capabilities["late-block-activate"] = true, true
	if err := m.apply(ctx, source); err != nil {
		return err
	}
	if err := m.Execute(ctx, "stop", nil, nil); err != nil {
		return err
	}
	return m.Execute(ctx, "migrate-incoming", map[string]string{"uri": uri}, nil)
}

// Wait returns when QEMU has loaded the guest or cannot. If postcopy begins, it
// calls postcopy once: the source has given up the guest by then.
func (in *Incoming) Wait(ctx context.Context, postcopy func() error) error {
	return in.monitor.watch(ctx, func() (bool, error) {
		info, err := in.monitor.migration(ctx)
		if err == nil && info.postcopy() && postcopy != nil {
			err, postcopy = postcopy(), nil
		}
		if err != nil {
			return false, err
		}
		return info.Status == "completed", info.failure()
	})
}

// Resume runs the guest, or lets it run as soon as it can.
func (in *Incoming) Resume(ctx context.Context) error {
	if state, err := in.monitor.runState(ctx); err != nil || state == "suspended" {
		return err
	}
	return in.monitor.Execute(ctx, "cont", nil, nil)
}

// BlockSizes returns the size of each memory backend, by its id.
func (in *Incoming) BlockSizes(ctx context.Context) (map[string]uint64, error) {
	var backends []struct {
		ID   string
		Size uint64
	}
	err := in.monitor.Execute(ctx, "query-memdev", nil, &backends)
	sizes := map[string]uint64{}
	for _, b := range backends {
		sizes[b.ID] = b.Size
	}
	return sizes, err
}

// Machine returns the machine type, such as "pc-q35-10.0".
func (in *Incoming) Machine(ctx context.Context) (string, error) {
	var class string
	err := in.monitor.Execute(ctx, "qom-get", map[string]string{"path": "/machine", "property": "type"}, &class)
	return strings.TrimSuffix(class, "-machine"), err
}
