package source

import (
	"context"
	"time"

	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// The rate is taken over paceWindow of the guest's memory, and a pause lets
	// paceStride pile up. That is half of what a roomy socket holds at least, so a
	// stream that speeds up soon shortens the pause.
	paceWindow, paceStride = 4 << 20, 512 << 10
	// A shorter pause is below what Go's timers keep to.
	minPause, maxPause = 2 * time.Millisecond, 30 * time.Millisecond
)

// pacer makes a multifd channel read a slow first pass in few, large pieces. To wake
// up for each of QEMU's writes would cost more than to copy them.
type pacer struct {
	drained bool // the last read has emptied the socket
	pause   time.Duration

	since   time.Time
	covered int // bytes of the guest's memory since then
	byRate  time.Duration
}

// note takes a packet of the first pass.
func (p *pacer) note(packet stream.Packet, pageSize int, roomy bool, now time.Time) {
	if p.since.IsZero() {
		p.since = now
	}
	if p.covered += (packet.Normal + packet.Zero) * pageSize; p.covered >= paceWindow {
		p.byRate = min(now.Sub(p.since)/time.Duration(p.covered/paceStride), maxPause)
		p.since, p.covered = now, 0
	}
	switch {
	case packet.Sync:
		p.pause = 0
	case roomy && p.byRate >= minPause:
		p.pause = p.byRate
	case packet.Payload == 0: // packets of zero pages are so small that any socket holds many
		p.pause = minPause
	default:
		p.pause = 0
	}
}

// rest waits out the pause before a read, unless other channels wait for this one.
func (p *pacer) rest(ctx context.Context, g *gate) {
	if p.pause == 0 || !p.drained {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, p.pause)
	defer cancel()
	_ = g.state.Wait(ctx, g.wanted)
}
