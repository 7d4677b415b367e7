package shrink

import (
	"context"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Pool bounds the threads that shrink pages, and their memory.
type Pool struct{ idle chan *Worker }

// NewPool returns a pool for half of this host's cores, since the rest are the guests'. It has two
// workers at least, so that one can begin while the other's result is being sent.
func NewPool() *Pool {
	const minWorkers, maxWorkers = 2, 16
	p := &Pool{idle: make(chan *Worker, max(minWorkers, min(runtime.GOMAXPROCS(0)/2, maxWorkers)))}
	for range cap(p.idle) {
		p.idle <- &Worker{pool: p}
	}
	return p
}

// Take waits for a worker. Callers get theirs in the order in which they ask.
func (p *Pool) Take(ctx context.Context) (*Worker, error) {
	select {
	case w := <-p.idle:
		return w, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Worker is the right to keep one core busy, and the memory for that.
type Worker struct {
	pool          *Pool
	strong        *zstdEncoder
	input, output []byte
	digests       digests // of the page at hand
}

// Release gives the worker back to its pool.
func (w *Worker) Release() { w.pool.idle <- w }

// CPUTime does some work, and returns what that has cost. A wait for a CPU does not count.
func CPUTime(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before := threadTime()
	work()
	return threadTime() - before
}

func threadTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t) // every Linux has this clock
	return time.Duration(t.Nano())
}
