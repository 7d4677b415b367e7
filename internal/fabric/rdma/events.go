package rdma

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

var errRemoved = errors.New("the RDMA device was removed")

// isGone says whether the kernel has taken a device away, and with it all that was made on it.
func isGone(device verbs.Device) bool {
	_, err := device.Query()
	return errors.Is(err, unix.EIO) || errors.Is(err, unix.ENODEV)
}

// letGo closes the removed devices that nothing uses any more.
func (p *Provider) letGo() { _, _ = p.library().Devices() } // it fails if none is left

// report logs a failure of the clean-up, and returns it.
func report(log *slog.Logger, err error) error {
	if err != nil {
		log.Warn("the RDMA device has not released something", "cause", err)
	}
	return err
}

// explain says what an unexpected event of the connection manager means.
func explain(event verbs.Event) error {
	switch event.Type {
	case verbs.Rejected:
		if reason, _, _ := bytes.Cut(event.Data, []byte{0}); bytes.HasPrefix(reason, []byte(rejectMark)) {
			return &fabric.Rejected{Reason: string(reason[len(rejectMark):])}
		}
		return fmt.Errorf("nothing listens for RDMA there (reject status %d)", event.Status)
	case verbs.AddrError:
		return errors.New("no RDMA device of this host reaches that address")
	case verbs.RouteError:
		return errors.New("the RDMA fabric has no route to that address")
	case verbs.Unreachable:
		return errors.New("the peer is unreachable over RDMA")
	case verbs.ConnectError:
		return fmt.Errorf("the RDMA connection could not be set up (status %d)", event.Status)
	case verbs.Disconnected:
		return errors.New("the peer closed the RDMA connection")
	case verbs.AddrChange:
		return errors.New("the RDMA device's address changed")
	case verbs.DeviceRemoval:
		return errRemoved
	}
	return fmt.Errorf("unexpected event %d of the connection manager (status %d)", event.Type, event.Status)
}

// A device has one queue of asynchronous events for the whole process, so its
// connections share a reader. It runs only while there are any.
var watchers = struct {
	sync.Mutex // guards byDevice and each watcher's conns
	byDevice   map[verbs.Device]*watcher
}{byDevice: map[verbs.Device]*watcher{}}

type watcher struct {
	events verbs.AsyncEvents
	conns  map[*conn]bool
	done   chan struct{}
}

// watchDevice fails c when its device reports an error for it, until unwatch.
func watchDevice(c *conn) (unwatch func(), err error) {
	watchers.Lock()
	defer watchers.Unlock()
	w := watchers.byDevice[c.device]
	if w == nil {
		events, err := c.device.AsyncEvents()
		if err != nil {
			return nil, err
		}
		w = &watcher{events, map[*conn]bool{}, make(chan struct{})}
		watchers.byDevice[c.device] = w
		go func() {
			defer close(w.done)
			events.Watch(func() { deliverErrors(c.device) })
		}()
	}
	w.conns[c] = true
	return func() {
		watchers.Lock()
		delete(w.conns, c)
		last := len(w.conns) == 0
		if last {
			delete(watchers.byDevice, c.device)
		}
		watchers.Unlock()
		if last {
			w.events.Close()
			<-w.done
		}
	}, nil
}

// deliverErrors fails the connections that the device has reported errors for.
func deliverErrors(device verbs.Device) {
	watchers.Lock()
	defer watchers.Unlock()
	w := watchers.byDevice[device]
	for w != nil {
		event, found := w.events.Take()
		if !found {
			return
		}
		for c := range w.conns {
			if event.Concerns(c.queue) {
				c.fail(event.Cause)
			}
		}
	}
}
