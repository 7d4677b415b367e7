package source

import (
	"context"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// settleTime is how long multifd channels get to leave the accept queue. QEMU has
// connected them all before it sends the block list.
const settleTime = 100 * time.Millisecond

// prepare readies the destination, and tells it which files the guest runs on.
func (m *Migration) prepare(ctx context.Context, request rdmaproto.Prepare) error {
	request.BootID = proc.BootID()
	if pid := m.qemu(); pid.IsQEMU() {
		mappings, err := ramblocks.SharedMappings(int(pid))
		request.FilesKnown = err == nil && !pid.RunsOnPrivateFile()
		for _, f := range mappings {
			request.Files = append(request.Files, rdmaproto.FileRange{Device: f.Device, Inode: f.Inode, Offset: f.Offset, Size: f.Size})
		}
	}
	return m.session.Call(ctx, request, nil)
}

// prepareFromStream is prepare with the settings that the stream gives away.
func (m *Migration) prepareFromStream(ctx context.Context, pro *prologue) (rdmaproto.Prepare, error) {
	request := rdmaproto.Prepare{Capabilities: map[string]bool{}, Parameters: map[string]any{}}
	facts := pro.parser.Facts()
	if facts.IgnoreShared {
		request.Capabilities["x-ignore-shared"] = true
	}
	if facts.Postcopy && pro.blockList == nil {
		request.Capabilities["postcopy-ram"] = true
	} else if facts.Postcopy {
		request.Capabilities["dirty-bitmaps"] = true
	}
	if m.session.Welcome.Managed && m.main.Kind == stream.ChannelMain {
		count := -1
		for count != len(m.channels())-1 {
			count = len(m.channels()) - 1
			if err := notify.Sleep(ctx, settleTime); err != nil {
				return request, err
			}
		}
		m.state.Update(func() { m.counted, count = true, len(m.others) })
		if request.Capabilities["multifd"] = count > 0; count > 0 {
			request.Parameters["multifd-channels"] = count
		}
	}
	return request, m.prepare(ctx, request)
}

func multifdChannels(settings rdmaproto.Prepare) int {
	if !settings.Capabilities["multifd"] {
		return 0
	}
	switch n := settings.Parameters["multifd-channels"].(type) {
	case int:
		return n
	case float64:
		return int(n)
	}
	return 0
}
