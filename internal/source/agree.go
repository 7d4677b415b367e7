package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// agree hands the block list to the peer, and learns how each block is placed.
func (m *Migration) agree(ctx context.Context, pro *prologue, settings qmp.Settings) error {
	facts := pro.parser.Facts()
	request := rdmaproto.Blocks{PageSize: facts.PageSize, Record: pro.blockList, Relay: m.whyRelay(facts, settings), Fence: &pro.fence}
	request.Postcopy = facts.PostcopyRAM && request.Relay == ""
	for _, b := range pro.parser.Blocks() {
		request.Blocks = append(request.Blocks, rdmaproto.Block{Name: b.Name, Size: b.Size})
	}
	// The destination QEMU may be waiting for a channel of a source that has given up, and would keep the
	// table back for ever. With a return path, a QEMU that hangs up cannot have completed.
	if facts.ReturnPath {
		defer m.failAtHangUp(ctx, io.EOF)()
	}
	var table rdmaproto.Table
	if err := m.session.Call(ctx, request, &table); err != nil {
		return err
	}
	if !slices.EqualFunc(table.Blocks, request.Blocks, func(a, b rdmaproto.Block) bool { return a.Name == b.Name && a.Size == b.Size }) {
		return errors.New("the peer's block table does not match the block list")
	}
	// QEMU has made all its channels by now, so a refusal closes them in the order that it survives.
	if err := host.CheckChannels(len(m.placers()) - 1); err != nil {
		return err
	}
	m.Tracker.SetBlocks(table.Blocks)
	report.LogPlacements(m.log, table.Blocks)

	m.placing = placing{parser: pro.parser, pageSize: facts.PageSize, fence: pro.fence, dataEnd: make([]uint64, len(table.Blocks))}
	var direct []bool
	var sizes []uint64
	var ramSize uint64
	for _, b := range table.Blocks {
		m.placing.starts, sizes = append(m.placing.starts, ramSize), append(sizes, b.Size)
		ramSize += b.Size
		direct = append(direct, request.Relay == "" && slices.Contains([]rdmaproto.Placement{rdmaproto.Pinned, rdmaproto.ODP, rdmaproto.Staged}, b.Placement))
	}
	m.ramSize.Store(ramSize)
	if !slices.Contains(direct, true) {
		m.loop.Note(handover.PagesRelayed)
		return nil
	}
	if err := m.useRouter(table); err != nil {
		return err
	}
	// The probe has been loaded, so the destination has all the channels it expects.
	m.state.Update(func() { m.counted = true })
	m.placing.direct, m.placing.multifd = direct, len(m.placers())-1
	if request.Postcopy {
		m.placing.marks = make([]marks, len(direct))
	}
	m.useDigests(sizes)
	m.gate.open(1 + m.placing.multifd)
	m.loop.Note(handover.PagesPlaced)
	return nil
}

// useRouter has chunks registered for the pool's WRITEs, if the peer has a block that can take any.
func (m *Migration) useRouter(table rdmaproto.Table) error {
	if !m.session.IsFenced() || !slices.ContainsFunc(table.Blocks, func(b rdmaproto.Block) bool { return b.ChunkSize > 0 }) {
		return nil
	}
	router, err := placement.NewRouter(table, m.session.Window)
	if err != nil {
		return err
	}
	m.session.Pool.Router, m.session.Pool.Written = router, &m.Tracker.RDMA
	m.placing.lag = router.Lag()
	m.Tracker.Follow(func(r *report.Report) { r.RegistrationWaitMS = time.Duration(router.Waited.Load()).Milliseconds() })
	m.spawn(func(ctx context.Context) error { return router.Serve(ctx, m.session.Call) })
	return nil
}

// useDigests lets pages that come again go in parts.
func (m *Migration) useDigests(sizes []uint64) {
	if m.session.WholePages {
		return
	}
	memory := cmp.Or(m.Session.DeltaMemory, new(shrink.DefaultMemory(m.ramSize.Load())))
	table, err := shrink.NewTable(*memory, m.placing.pageSize, sizes)
	if err != nil {
		m.log.Warn("pages that come again are sent whole", "cause", err)
	}
	m.session.Link.UseTable(table)
}

// whyRelay returns what is known up front to rule out direct placement.
func (m *Migration) whyRelay(facts stream.Facts, settings qmp.Settings) string {
	compression, _ := settings.Parameters["multifd-compression"].(string)
	switch {
	case facts.IgnoreShared:
		return "x-ignore-shared is on"
	case facts.PageSize > ram.MaxPageSize:
		return fmt.Sprintf("the guest's pages have %d bytes", facts.PageSize)
	case settings.Capabilities["multifd"] && compression != "" && compression != "none":
		return "multifd compression is enabled"
	case settings.Capabilities["compress"]:
		return "pages are compressed"
	case settings.Capabilities["x-colo"]:
		return "COLO keeps a copy of each page that it loads"
	}
	return ""
}
