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

// live has the connections that have queues. A device has one queue of asynchronous events for the
// whole process, so one connection may take an event that concerns another.
var live = struct {
	sync.Mutex
	conns map[*conn]bool
}{conns: map[*conn]bool{}}

// deliverErrors fails the connections that the device has reported errors for. Nobody waits for those,
// since each also flushes the connection's receives or disconnects it. They only say why.
func deliverErrors(device verbs.Device) {
	live.Lock()
	defer live.Unlock()
	for event, found := device.TakeError(); found; event, found = device.TakeError() {
		for c := range live.conns {
			if c.device == device && event.Concerns(c.queue) {
				c.fail(event.Cause)
			}
		}
	}
}
