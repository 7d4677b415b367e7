package dest

import (
	"context"
	"errors"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// confirmArrival answers once QEMU has loaded the stream up to the request's last byte. QEMU reads
// only when it has used up what it has, so that byte is given alone, when all else has been read.
func (m *Migration) confirmArrival(ctx context.Context, request rdmaproto.Arrival) (any, error) {
	main, final := &sink{migration: m}, len(request.Last)-1
	if final < 0 || len(request.Last) > rdmaproto.MaxArrival {
		return nil, errors.New("the peer's request to confirm the arrival is malformed")
	} else if m.channel(0) == nil || !m.loop.Is((*handover.Destination).Committed) {
		return nil, handover.ErrOutOfTurn
	}
	if err := m.session.AwaitApplied(ctx, rdmaproto.Await{Lane: rdmaproto.ControlLane + 1, Seq: request.After}); err != nil {
		return nil, err
	}
	for _, piece := range [][]byte{request.Last[:final], request.Last[final:]} {
		if _, err := main.Write(piece); err != nil {
			return nil, err
		}
		if err := m.awaitRead(ctx); err != nil {
			return nil, err
		}
	}
	m.Tracker.Relayed.Add(uint64(len(request.Last)))
	err := m.note(handover.Arrived)
	m.setSwitchover(true)
	return nil, err
}

// awaitRead returns once QEMU has read all of its main channel. One that has failed has nothing
// unread either, and then this waits for the migration to halt.
func (m *Migration) awaitRead(ctx context.Context) error {
	const firstLook, slowestLook = 50 * time.Microsecond, 10 * time.Millisecond
	conn := m.channel(0).Conn
	for interval := firstLook; !m.loop.Is((*handover.Destination).Loaded); interval = min(interval+interval/4, slowestLook) {
		if proc.Unread(conn) == 0 && !intake.HungUp(conn) {
			break
		}
		if err := notify.Sleep(ctx, interval); err != nil {
			return err
		}
	}
	return nil
}

// setSwitchover says whether a broken link is to be given up soon. Once the guest has arrived, that lets
// a held QEMU end its load. Any other lacks the end of its stream, and only the link's return helps it.
func (m *Migration) setSwitchover(stopped bool) {
	if m.loop.Is((*handover.Destination).Arrived) {
		stopped = m.traits.Held
	}
	m.session.SetSwitchover(stopped)
}
