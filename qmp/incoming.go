package qmp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

const lateActivation = "late-block-activate"

// Incoming is a migration to the monitor's QEMU.
type Incoming struct {
	monitor *Monitor
	undo    Settings
}

// Incoming checks that QEMU was started with -incoming defer, and still waits.
func (m *Monitor) Incoming(ctx context.Context) (*Incoming, error) {
	if err := m.checkDeferred(ctx); err != nil {
		return nil, err
	}
	return &Incoming{monitor: m}, nil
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
	own, err := m.Settings(ctx)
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
	// QEMU must not lock the disks while the source may yet resume the guest.
	source.Capabilities["events"], source.Capabilities[lateActivation] = true, true
	in.undo = own.only(source.names())
	if err := m.apply(ctx, source); err != nil {
		return err
	}
	if err := m.Execute(ctx, "stop", nil, nil); err != nil {
		return err
	}
	return m.Execute(ctx, "migrate-incoming", map[string]string{"uri": uri}, nil)
}

// Wait returns when QEMU has loaded the guest or cannot. If postcopy begins, it calls
// postcopy once. The guest may run only when the source's [Progress] says Postcopy too.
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

// Restore comes after a migration that has completed on both sides. It leaves QEMU as
// it would be without what Listen has set, so that the guest can do all that it could.
func (in *Incoming) Restore(ctx context.Context) error {
	m := in.monitor
	if err := m.awaitCleanUp(ctx); err != nil {
		return err
	}
	if err := m.apply(ctx, in.undo); err != nil {
		return err
	}
	state, err := m.runState(ctx)
	if err != nil || state == "running" || in.undo.Capabilities[lateActivation] || m.client.Version.QEMU.Major >= 10 {
		return err
	}
	return in.activateDisks(ctx)
}

// activateDisks is for a QEMU before 10.0, which aborts if it is to send a guest whose
// disks are inactive. It has no command for this but cont. Adding an export activates a
// disk before anything else, so each gets one that is then refused for its name.
func (in *Incoming) activateDisks(ctx context.Context) error {
	const tooLong = 4097
	var nodes []struct {
		Name string `json:"node-name"`
	}
	if err := in.monitor.Execute(ctx, "query-named-block-nodes", map[string]bool{"flat": true}, &nodes); err != nil {
		return err
	}
	for _, node := range nodes {
		export := map[string]string{"type": "nbd", "id": "qrdma", "node-name": node.Name, "name": strings.Repeat("-", tooLong)}
		if err := in.monitor.Execute(ctx, "block-export-add", export, nil); errors.Is(err, ErrClosed) || errors.Is(err, errBusy) {
			return err
		}
	}
	return context.Cause(ctx)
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
