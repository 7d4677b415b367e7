package platform

import (
	"context"
	"time"

	"github.com/fsnotify/fsnotify"
)

const pollInterval = time.Second

// watch calls changed at each change in a folder. It also looks at intervals if polls is set,
// and while the folder cannot be watched, as before the platform's first start.
func watch(ctx context.Context, dir string, polls bool, changed func()) {
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		defer watcher.Close()
		changes, overflows = watcher.Events, watcher.Errors
	}
	for {
		var again <-chan time.Time
		if watcher == nil || len(watcher.WatchList()) == 0 && watcher.Add(dir) != nil || polls {
			again = time.After(pollInterval)
		}
		changed()
		select {
		case <-ctx.Done():
			return
		case <-again:
		case <-changes:
		case <-overflows: //nolint:errcheck // events were lost, and the next look reads the whole folder
		}
	}
}
