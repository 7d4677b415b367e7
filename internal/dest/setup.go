package dest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/guestmem"
	"github.com/qrdma/qrdma-proxy/internal/proc"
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
	m.source = &request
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
	mappings, _ := ramblocks.SharedMappings(int(m.pid))
	if i := slices.IndexFunc(mappings, m.isSources); i >= 0 && !m.source.Capabilities["x-ignore-shared"] {
		return fmt.Errorf("both QEMUs keep guest memory in the same file, %s; give the destination its own mem-path", mappings[i].Path)
	}
	return nil
}

// exclude keeps the probe from what may be the source guest's memory. No other
// process can have opened a file that has no name.
func (m *Migration) exclude(mapping ramblocks.Mapping) (reason string) {
	if m.isSources(mapping) || m.onSourceHost() && !m.source.FilesKnown && !strings.HasSuffix(mapping.Path, " (deleted)") {
		return "the source QEMU might be using the same file"
	}
	return ""
}

func (m *Migration) isSources(mapping ramblocks.Mapping) bool {
	return m.onSourceHost() && slices.ContainsFunc(m.source.Files, func(f rdmaproto.FileRange) bool {
		return mapping.Overlaps(ramblocks.Mapping{Device: f.Device, Inode: f.Inode, Offset: f.Offset, Size: f.Size})
	})
}

func (m *Migration) onSourceHost() bool {
	return m.source.BootID == "" || m.source.BootID == proc.BootID()
}

// agree passes the block list on to QEMU, and answers with the placements.
func (m *Migration) agree(ctx context.Context, request rdmaproto.Blocks) (any, error) {
	probe, err := m.probeRequest(request)
	if err == nil {
		err = m.checkSizes(ctx, probe)
	}
	if err != nil {
		return nil, err
	}
	if _, err := probe.QEMU.Write(request.Record); err != nil {
		return nil, err
	}
	m.Tracker.Relayed.Add(uint64(len(request.Record)))
	found, err := m.find(ctx, request.Relay, probe)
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
	validPages := request.PageSize >= minPageSize && request.PageSize <= guestmem.MaxPageSize && request.PageSize&(request.PageSize-1) == 0
	if len(probe.Blocks) > stream.MaxBlocks || !validPages && request.Relay == "" ||
		slices.ContainsFunc(probe.Blocks, func(b stream.Block) bool { return len(b.Name) > maxName }) {
		return probe, errors.New("the peer's block list is malformed")
	}
	return probe, m.refuseSourceFiles()
}

func (m *Migration) find(ctx context.Context, relay string, probe ramblocks.Request) ([]ramblocks.Result, error) {
	if m.Target.Probe != nil && relay == "" {
		return m.Target.Probe(ctx, probe)
	}
	if _, err := ramblocks.SharedMappings(probe.PID); relay == "" && probe.PID == 0 {
		relay = "the destination QEMU is not a process that the proxy can see"
	} else if relay == "" && err != nil {
		relay = fmt.Sprintf("the destination QEMU cannot be inspected (run the proxy as its user, or as root): %v", err)
	}
	if relay != "" {
		return slices.Repeat([]ramblocks.Result{{Reason: relay}}, len(probe.Blocks)), nil
	}
	return ramblocks.Probe(ctx, probe)
}

// checkSizes names a block that QEMU would refuse, since QEMU says so only in its
// own log. Without QMP that is a guess, and is kept in case QEMU does fail.
func (m *Migration) checkSizes(ctx context.Context, probe ramblocks.Request) error {
	if m.Target.Incoming == nil {
		sizes := proc.PID(probe.PID).LikelyBlockSizes()
		shared, _ := ramblocks.SharedMappings(probe.PID)
		for _, mapping := range shared {
			sizes = append(sizes, mapping.Size)
		}
		m.state.Update(func() { m.hint = guessMismatch(probe.Blocks, sizes) })
		return nil
	}
	sizes, err := m.Target.Incoming.BlockSizes(ctx)
	if errors.Is(err, qmp.ErrClosed) { // it has refused the stream's header
		return m.loadFailure(qmp.ErrClosed)
	}
	for _, b := range probe.Blocks {
		if size, known := sizes[strings.TrimPrefix(b.Name, "/objects/")]; known && size != b.Size {
			return errors.New(describeMismatch(b, "has", size))
		}
	}
	return err
}

// checkMachine keeps a hint if the main channel, which begins with head, is of
// another machine type. QEMU is about to exit then, and says why only in its log.
func (m *Migration) checkMachine(head []byte) {
	var parser stream.Parser
	_, _ = parser.Next(head) // without a header, there is no machine type
	m.state.Update(func() {
		if source := parser.Facts().Machine; source != "" && m.machine != "" && source != m.machine {
			m.hint = fmt.Sprintf("the machine type is %q at the source and %q at the destination; start the destination with the source's -machine", source, m.machine)
		}
	})
}

func describeMismatch(b stream.Block, has string, size uint64) string {
	return fmt.Sprintf("RAM block %q has %s (%d bytes) at the source and %s %s (%d bytes) at the destination; give both QEMUs the same memory",
		b.Name, humanize.IBytes(b.Size), b.Size, has, humanize.IBytes(size), size)
}

func guessMismatch(blocks []stream.Block, sizes []uint64) string {
	const smallest = 8 << 20 // below this, too much else looks like RAM
	var missing []stream.Block
	for _, b := range blocks {
		if i := slices.Index(sizes, b.Size); i >= 0 {
			sizes = slices.Delete(sizes, i, i+1)
		} else if b.Size >= smallest {
			missing = append(missing, b)
		}
	}
	if len(missing) == 0 || len(sizes) == 0 {
		return ""
	}
	distance := func(size uint64) uint64 { return max(size, missing[0].Size) * 100 / min(size, missing[0].Size) }
	return describeMismatch(missing[0], "seems to have", slices.MinFunc(sizes, func(a, b uint64) int { return int(distance(a)) - int(distance(b)) }))
}
