package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// A QEMU without a return path says "completed" at its last write, and a platform then ends it. So that write
// must not return before the destination has the guest. The stream ends with a description that no guest needs.
// The proxy stops reading where that begins, and never lets QEMU get further ahead than the stream must still go.

// arrivalTimeout bounds the wait for a destination QEMU that hangs. The source QEMU takes no command meanwhile.
const arrivalTimeout = 30 * time.Second

// leastDescription returns the size below which no description of that machine's devices has been seen.
func leastDescription(machine string) int {
	if strings.HasPrefix(machine, "pc-") {
		return 4 * intake.NarrowBuffer
	}
	return 8 << 10
}

// leastLeft returns how many bytes QEMU has yet to write at least. It grows in steps that double.
func (c *channel) leastLeft() int {
	const leastRecord = 8
	m := c.migration
	facts := m.placing.parser.Facts()
	least := leastDescription(facts.Machine)
	// Each page that the first pass has yet to reach takes a record, unless QEMU leaves pages out or has other channels for them.
	if facts.PageSize == 0 || m.rings.Load().others > 0 || c.pageCount*uint64(facts.PageSize) < m.reached.Load() {
		return least
	}
	for records := m.leftOfFirstPass() / uint64(facts.PageSize); uint64(2*least) <= records*leastRecord; {
		least *= 2
	}
	return least
}

// limitRead returns the most that the next read may take. With QEMU's buffer, that is less than QEMU has left to write.
func (c *channel) limitRead() int {
	m := c.migration
	if c != m.main || m.placing.parser == nil || !m.loop.Is((*handover.Source).ConfirmsArrival) {
		c.Widen()
		return maxRead
	}
	// A read takes one share of what is left, and QEMU's buffer up to three.
	const shares = 4
	limit := min(c.leastLeft()/shares, maxRead)
	if c.unrestricted == nil && c.buffer.size == 0 { // where the last step would fail, the others only cost time
		c.unrestricted = c.Restrict(m.qemu(), leastDescription(m.placing.parser.Facts().Machine)/shares)
	}
	if c.unrestricted == nil && (c.buffer.size == 0 || c.buffer.size > limit) {
		c.unrestricted, c.buffer = c.Restrict(m.qemu(), limit), socketBuffer{limit, time.Now()}
	}
	if c.unrestricted != nil {
		c.Widen()
		return maxRead
	}
	return limit
}

// endAfterArrival passes on the devices' state. What it has kept back follows only once QEMU has completed.
func (c *channel) endAfterArrival(ctx context.Context) (err error) {
	m := c.migration
	ending := watch.Ending{Withhold: !m.session.Welcome.Held}
	for err == nil {
		data := c.ring.unread()
		m.notices.noteTail(data)
		pass, last := ending.Next(data)
		c.ring.consume(len(data))
		if err = c.relayCopies(ctx, pass); err == nil && len(last) > 0 {
			err = c.awaitArrival(ctx, last)
		}
		if err == nil {
			err = c.fill(ctx, true)
		}
	}
	if !isEnd(err) {
		return err
	} else if !m.noteEnd() {
		return nil
	}
	if cause := c.whyEarly(ending.Description); cause != nil {
		m.log.Warn("QEMU may have said completed before its guest had arrived; to rule that out, turn its return-path on", "cause", cause)
	}
	if err := c.relayCopies(ctx, ending.Rest()); err != nil {
		return err
	}
	return c.end(ctx)
}

func (c *channel) relayCopies(ctx context.Context, data []byte) error {
	for piece := range slices.Chunk(data, minRead) {
		c.relayCopy(piece)
		if err := c.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *channel) awaitArrival(ctx context.Context, last []byte) error {
	m := c.migration
	ctx, cancel := context.WithTimeoutCause(ctx, arrivalTimeout, fmt.Errorf("the destination QEMU has not loaded the devices within %v; its log may say why", arrivalTimeout))
	defer cancel()
	if err := c.sendBytes(ctx); err != nil {
		return err
	}
	if err := m.session.Call(ctx, rdmaproto.Arrival{After: c.stream.Last().Seq, Last: last}, nil); err != nil {
		return err
	}
	m.Tracker.Relayed.Add(uint64(len(last)))
	m.loop.Note(handover.Arrived)
	return nil
}

// whyEarly says why QEMU's last write may not have waited, given the length of its description.
func (c *channel) whyEarly(description int) error {
	m := c.migration
	switch {
	case description == 0:
		return errors.New("its machine has suppress-vmdesc")
	case description < leastDescription(m.placing.parser.Facts().Machine):
		return fmt.Errorf("the description of its devices has only %d bytes", description)
	case !m.qemu().IsQEMU():
		return errors.New("what writes the stream is no QEMU that the proxy can see")
	}
	return c.unrestricted
}
