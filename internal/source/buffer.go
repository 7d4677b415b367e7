package source

import (
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/handover"
)

// socketBuffer is what the channel has made of the buffer of QEMU's socket, which is one more queue.
type socketBuffer struct {
	size  int // 0 while it is as QEMU made it
	since time.Time
}

// fitBuffer follows the size of the channel's reads. A change costs a search of QEMU's
// descriptors, so it is made seldom, and not while the guest waits.
func (c *channel) fitBuffer(asked int, drained bool) {
	const settle = 50 * time.Millisecond
	b, size := &c.buffer, asked
	if size < maxRead {
		size /= 2 // the kernel doubles it
	}
	widens := size == maxRead && b.size != maxRead
	differs := size*2 < b.size || size > b.size*2
	// A socket that the last read has emptied is no queue, and a read below the least batch is one of few.
	follows := differs && !drained && asked >= flow.MinBatch && time.Since(b.since) >= settle
	if !widens && !follows || c.migration.loop.Is((*handover.Source).Stopped) {
		return
	}
	_ = c.SetBuffer(c.migration.qemu(), size) // it takes the right to trace QEMU
	*b = socketBuffer{size, time.Now()}
}
