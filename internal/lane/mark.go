package lane

import "context"

// Mark stands for all that a lane had queued at some moment.
type Mark struct {
	lane *Lane
	seq  uint64
}

// Mark posts all that is queued and asks for its acknowledgement, but does not wait.
func (l *Lane) Mark() Mark {
	l.state.Lock()
	defer l.state.Unlock()
	l.ask(l.lastSeq)
	return Mark{l, l.lastSeq}
}

// Passed says whether the peer has applied it all.
func (m Mark) Passed() bool { return m.lane.Acked() >= m.seq }

// Await returns once the peer has applied it all.
func (m Mark) Await(ctx context.Context) error {
	return m.lane.state.Wait(ctx, func() bool { return m.lane.acked >= m.seq })
}

// AwaitOverlap returns once the peer has applied as much of it as may have a page of b.
func (m Mark) AwaitOverlap(ctx context.Context, b *Batch) error {
	l := m.lane
	l.state.Lock()
	defer l.state.Unlock()
	for seq := m.seq; seq > l.acked; seq-- {
		if l.queue[seq-1-l.acked].span.overlaps(b.span) {
			return l.state.Await(ctx, func() bool { return l.acked >= seq })
		}
	}
	return nil
}

// StageReplays is for pages that may be unacknowledged when the peer seals its memory. A WRITE
// would break each new connection then.
func (m Mark) StageReplays() { m.lane.state.Update(func() { m.lane.stageReplays = true }) }
