package shrink

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
)

// Stage is a kind of work.
type Stage uint8

// The stages.
const (
	Digest Stage = iota
	Fast
	Strong
)

// loadMemory is the time over which a pool's load is taken.
const loadMemory = 100 * time.Millisecond

// Pool bounds the threads that shrink pages, and their memory. It knows how fast they are.
type Pool struct {
	idle chan *Worker
	// cores is how many the work may count on. The rest are the guests'.
	cores float64

	mu sync.Mutex // guards the fields below
	// By stage: the bytes that were worked on, and the CPU seconds that took. A first guess
	// is counted in, which a few batches outweigh.
	bytes, seconds [Strong + 1]float64
	load           float64 // workers that were busy lately, as of loadAt
	loadAt         time.Time
	working        int // workers that are at a stage now
}

// NewPool returns a pool that suits this host. It has two workers at least, so that one
// can begin while the other's result is being sent.
func NewPool() *Pool {
	const maxCores, guessSeconds = 16, 0.001
	cores := max(1, min(runtime.GOMAXPROCS(0)/2, maxCores))
	p := &Pool{idle: make(chan *Worker, max(2, cores)), cores: float64(cores)}
	for range cap(p.idle) {
		p.idle <- &Worker{pool: p}
	}
	for stage, speed := range [...]float64{Digest: 2e9, Fast: 500e6, Strong: 150e6} {
		p.bytes[stage], p.seconds[stage] = speed*guessSeconds, guessSeconds
	}
	return p
}

// Speed returns the bytes a second of one core at a stage.
func (p *Pool) Speed(stage Stage) float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes[stage] / p.seconds[stage]
}

// Capacity is Speed for all the cores that the pool may count on.
func (p *Pool) Capacity(stage Stage) float64 { return p.cores * p.Speed(stage) }

// HasSpare says whether the workers need less than those cores, both now and lately.
func (p *Pool) HasSpare() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.age()
	return p.load < p.cores && float64(p.working) < p.cores
}

func (p *Pool) age() {
	now := time.Now()
	p.load *= math.Exp(-now.Sub(p.loadAt).Seconds() / loadMemory.Seconds())
	p.loadAt = now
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
	strong        *zstd.Encoder
	input, output []byte
	digests       digests // of the page at hand
}

// Release gives the worker back to its pool.
func (w *Worker) Release() { w.pool.idle <- w }

// Time does one stage's work on size bytes, and tells the pool what that has cost. The speed
// goes by CPU time, so a host that is busy for a while does not pass for a slow one. The load
// goes by the clock, so there it counts for more.
func (w *Worker) Time(stage Stage, size int, work func()) {
	p := w.pool
	p.mu.Lock()
	p.working++
	p.mu.Unlock()

	runtime.LockOSThread()
	began, before := time.Now(), threadTime()
	work()
	used := threadTime() - before
	runtime.UnlockOSThread()

	p.mu.Lock()
	defer p.mu.Unlock()
	p.working--
	p.bytes[stage] += float64(size)
	p.seconds[stage] += used.Seconds()
	p.age()
	p.load += time.Since(began).Seconds() / loadMemory.Seconds()
}

func threadTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t) // every Linux has this clock
	return time.Duration(t.Nano())
}
