package daemon

import (
	"errors"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// historyVersion is that of history.json, whose data is the reports of the status, in their order.
const historyVersion = 1

// keepHistory reads the migrations of earlier runs, and saves each change until the daemon stops.
// No migration waits for the disk, and none fails by it.
func (d *Daemon) keepHistory(path string) {
	file := state.File[[]report.Report]{Path: path, Version: historyVersion}
	earlier, err := file.Load()
	if err != nil {
		d.log.Warn("the history starts empty", "cause", err)
	}
	if errors.Is(err, state.ErrLater) {
		return
	}
	earlier = earlier[:min(len(earlier), maxRecent)]
	for i := range earlier {
		if earlier[i].Status == report.Running {
			earlier[i].SetResult(handover.Verdict{Cause: errors.New("the daemon ended during this migration"), Advice: handover.AskLibvirt})
		}
	}
	slices.Reverse(earlier)
	d.registry.restore(earlier)
	d.workers.Go(func() {
		failing := false
		for seen := 0; d.registry.awaitChange(d.serving, &seen) == nil; {
			current, recent, _ := d.registry.reports()
			err := file.Save(append(current, recent...))
			if err != nil && !failing {
				d.log.Warn("cannot save the history; set state-dir to a folder that the daemon may write to", "cause", err)
			}
			failing = err != nil
		}
	})
}
