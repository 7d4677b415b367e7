package dest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

func (m *Migration) prepare(ctx context.Context, request rdmaproto.Prepare) (any, error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	if err := m.note(handover.PrepareAsked); err != nil {
		return nil, err
	}
	m.source = request
	if request.BootID != "" && request.BootID != proc.BootID() { // none of the source's files can be here
		m.source.Files, m.source.FilesKnown = nil, true
	}
	m.log.Info("migration started", "peer", m.session.Hello.Host, "transport", m.session.Status().Transport)
	if err := m.refuseSourceFiles(); err != nil {
		return nil, err
	}
	prepared, err := m.Host.Prepare(ctx, request)
	if err != nil {
		return nil, cmp.Or(proc.Shortage(err), fmt.Errorf("prepare the destination QEMU: %w", err))
	}
	m.state.Update(func() { m.prepared = prepared })
	m.spawn(m.followLoad)
	return prepared.Prepared, nil
}

// refuseSourceFiles fails if QEMU has the source guest's own memory mapped.
func (m *Migration) refuseSourceFiles() error {
	if len(m.source.Files) == 0 {
		return nil
	}
	mappings, _ := ramblocks.SharedMappings(int(m.pid))
	if i := slices.IndexFunc(mappings, m.isSources); i >= 0 && !m.source.Capabilities["x-ignore-shared"] {
		return fmt.Errorf("both QEMUs keep guest memory in the same file, %s; give the destination its own mem-path", mappings[i].Path)
	}
	return nil
}

// exclude keeps the probe from what may be the source guest's memory. No other
// process can have opened a file that has no name.
func (m *Migration) exclude(mapping ramblocks.Mapping) (reason string) {
	if m.isSources(mapping) || !m.source.FilesKnown && !strings.HasSuffix(mapping.Path, " (deleted)") {
		return "the source QEMU might be using the same file"
	}
	return ""
}

func (m *Migration) isSources(mapping ramblocks.Mapping) bool {
	return slices.ContainsFunc(m.source.Files, func(f rdmaproto.FileRange) bool {
		return mapping.Overlaps(ramblocks.Mapping{Device: f.Device, Inode: f.Inode, Offset: f.Offset, Size: f.Size})
	})
}

// agree passes the block list on to QEMU, and answers with the placements.
func (m *Migration) agree(ctx context.Context, request rdmaproto.Blocks) (any, error) {
	probe, err := m.probeRequest(request)
	if err != nil {
		return nil, err
	}
	mappings, unseen := ramblocks.SharedMappings(probe.PID)
	if err := m.checkSizes(probe.Request, mappings); err != nil {
		return nil, err
	}
	if _, err := probe.QEMU.Write(request.Record); err != nil {
		return nil, err
	}
	m.Tracker.Relayed.Add(uint64(len(request.Record)))
	found, err := m.find(ctx, request.Relay, probe, unseen)
	if err != nil {
		return nil, err
	}
	if m.Vet != nil {
		if err := m.Vet(); err != nil {
			ram.CloseAll(found)
			return nil, err
		}
	}
	table, err := m.memory.plan(ctx, request, found)
	if err != nil {
		return nil, err
	}
	report.LogPlacements(m.log, table.Blocks)
	if !slices.ContainsFunc(found, func(f ram.Found) bool { return f.Medium != nil }) {
		return table, m.note(handover.PagesRelayed)
	}
	return table, m.note(handover.PagesPlaced)
}

func (m *Migration) probeRequest(request rdmaproto.Blocks) (probe ram.Request, err error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	if err := m.note(handover.TableAsked); err != nil {
		return probe, err
	}
	probe.Process, probe.Postcopy = m.process, request.Postcopy
	probe.Request = ramblocks.Request{PID: int(m.pid), QEMU: &sink{migration: m}, PageSize: request.PageSize, Exclude: m.exclude}
	// The fence has a section footer, which only a QEMU that is told so does not expect.
	options := strings.Join(m.pid.Arguments(), " ")
	if request.Fence != nil && !strings.Contains(options, "send-section-footer") && !m.pid.Has("readconfig") {
		probe.Fence = func(ctx context.Context) error { return m.fence(ctx, *request.Fence, request.PageSize) }
	}
	for _, b := range request.Blocks {
		probe.Blocks = append(probe.Blocks, stream.Block{Name: b.Name, Size: b.Size})
	}
	const minPageSize, maxName = 1024, 255
	validPages := request.PageSize >= minPageSize && request.PageSize <= ram.MaxPageSize && request.PageSize&(request.PageSize-1) == 0
	if len(probe.Blocks) > stream.MaxBlocks || !validPages && request.Relay == "" ||
		slices.ContainsFunc(probe.Blocks, func(b stream.Block) bool { return len(b.Name) > maxName }) {
		return probe, errors.New("the peer's block list is malformed")
	}
	return probe, m.refuseSourceFiles()
}

// find probes the blocks, unless relay says why not, or unseen why QEMU's mappings
// cannot be read.
func (m *Migration) find(ctx context.Context, relay string, probe ram.Request, unseen error) ([]ram.Found, error) {
	switch {
	case relay != "":
	case m.Probe != nil:
		return m.Probe(ctx, probe)
	case probe.PID == 0:
		relay = "the destination QEMU is not a process that the proxy can see"
	case unseen != nil:
		relay = cmp.Or(proc.Shortage(unseen), fmt.Errorf("the destination QEMU cannot be inspected (run the proxy as its user, or as root): %w", unseen)).Error()
	default:
		return ram.Probe(ctx, probe)
	}
	return slices.Repeat([]ram.Found{{Reason: relay}}, len(probe.Blocks)), nil
}

// fence returns once QEMU has loaded all that it has been given. Where the fence is a sync
// point, each multifd channel gets a SYNC as soon as it has had its greeting. The source
// sends no packet before it has the table.
func (m *Migration) fence(ctx context.Context, f rdmaproto.Fence, pageSize int) error {
	m.state.Lock()
	before := m.fences
	m.state.Unlock()
	if _, err := (&sink{migration: m}).Write(watch.AppendFence(nil, f.Section, watch.FencePing+before)); err != nil {
		return err
	}
	for next := 1; ; next++ {
		var passed bool
		err := m.state.Wait(ctx, func() bool {
			passed = m.fences > before
			return passed || f.Sync && next < len(m.channels) && m.channels[next].fed >= stream.MultifdGreeting
		})
		if err != nil || passed {
			return err
		}
		if _, err := (&sink{migration: m, index: next}).Write(watch.SyncPacket(pageSize)); err != nil {
			return err
		}
	}
}
