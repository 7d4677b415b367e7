package dest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

func (m *Migration) prepare(ctx context.Context, request rdmaproto.Prepare) (any, error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	if m.source != nil {
		return nil, errOutOfTurn(request)
	}
	m.source, m.onSourceHost = &request, request.BootID == "" || request.BootID == proc.BootID()
	m.log.Info("migration started", "peer", m.session.Hello.Host, "transport", m.session.Status().Transport)
	if err := m.refuseSourceFiles(); err != nil || m.Target.Incoming == nil {
		return nil, err
	}
	machine, _ := m.Target.Incoming.Machine(ctx) // only for a hint
	m.state.Update(func() { m.machine = machine })
	if err := m.Target.Incoming.Listen(ctx, qmp.Settings{Capabilities: request.Capabilities, Parameters: request.Parameters}, m.Target.URI); err != nil {
		return nil, fmt.Errorf("prepare the destination QEMU: %w", err)
	}
	m.group.Go(func() error { return m.watchByQMP(ctx) })
	return nil, nil
}

// refuseSourceFiles fails if QEMU has the source guest's own memory mapped.
func (m *Migration) refuseSourceFiles() error {
	if !m.onSourceHost {
		return nil
	}
	mappings, _ := ramblocks.SharedMappings(int(m.pid))
	return m.refuseAmong(mappings)
}

func (m *Migration) refuseAmong(mappings []ramblocks.Mapping) error {
	if i := slices.IndexFunc(mappings, m.isSources); i >= 0 && !m.source.Capabilities["x-ignore-shared"] {
		return fmt.Errorf("both QEMUs keep guest memory in the same file, %s; give the destination its own mem-path", mappings[i].Path)
	}
	return nil
}

// exclude keeps the probe from what may be the source guest's memory. No other
// process can have opened a file that has no name.
func (m *Migration) exclude(mapping ramblocks.Mapping) (reason string) {
	if m.isSources(mapping) || m.onSourceHost && !m.source.FilesKnown && !strings.HasSuffix(mapping.Path, " (deleted)") {
		return "the source QEMU might be using the same file"
	}
	return ""
}

func (m *Migration) isSources(mapping ramblocks.Mapping) bool {
	return m.onSourceHost && slices.ContainsFunc(m.source.Files, func(f rdmaproto.FileRange) bool {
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
	if err := m.refuseAmong(mappings); err != nil {
		return nil, err
	}
	if err := m.checkSizes(ctx, probe, mappings); err != nil {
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
	table, err := m.memory.plan(request, found)
	if err != nil {
		return nil, err
	}
	report.LogPlacements(m.log, table.Blocks)
	m.group.Go(func() error { return m.memory.survey(ctx) })
	return table, nil
}

func (m *Migration) probeRequest(request rdmaproto.Blocks) (probe ramblocks.Request, err error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	if m.probed || m.conn(0) == nil || m.now().committed {
		return probe, errOutOfTurn(request)
	}
	m.probed = true
	probe = ramblocks.Request{PID: int(m.pid), QEMU: &sink{m, 0}, PageSize: request.PageSize, Exclude: m.exclude}
	for _, b := range request.Blocks {
		probe.Blocks = append(probe.Blocks, stream.Block{Name: b.Name, Size: b.Size})
	}
	const minPageSize, maxName = 1024, 255
	validPages := request.PageSize >= minPageSize && request.PageSize <= ram.MaxPageSize && request.PageSize&(request.PageSize-1) == 0
	if len(probe.Blocks) > stream.MaxBlocks || !validPages && request.Relay == "" ||
		slices.ContainsFunc(probe.Blocks, func(b stream.Block) bool { return len(b.Name) > maxName }) {
		return probe, errors.New("the peer's block list is malformed")
	}
	return probe, nil
}

// find probes the blocks, unless relay says why not, or unseen why QEMU's mappings
// cannot be read.
func (m *Migration) find(ctx context.Context, relay string, probe ramblocks.Request, unseen error) ([]ramblocks.Result, error) {
	if m.Target.Probe != nil && relay == "" {
		return m.Target.Probe(ctx, probe)
	}
	if relay == "" && probe.PID == 0 {
		relay = "the destination QEMU is not a process that the proxy can see"
	} else if relay == "" && unseen != nil {
		relay = fmt.Sprintf("the destination QEMU cannot be inspected (run the proxy as its user, or as root): %v", unseen)
	}
	if relay != "" {
		return slices.Repeat([]ramblocks.Result{{Reason: relay}}, len(probe.Blocks)), nil
	}
	return ramblocks.Probe(ctx, probe)
}
