package lane

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
)

// Shared is what all of a process's migrations share.
type Shared struct {
	// Load is nil in a simulation, where the CPUs take no time.
	Load func() flow.Load

	workers *shrink.Pool
	// A link carries both ways at once, so each has the whole of a cap.
	outflow, inflow Cap
	began           time.Time

	mu  sync.Mutex // guards cpu, and is taken after a link's lock
	cpu *flow.CPU
}

// NewShared returns it with a cap in bytes a second, or 0 for none.
func NewShared(maxBandwidth uint64) *Shared {
	s := &Shared{Load: readLoad, workers: shrink.NewPool(), began: time.Now(), cpu: flow.NewCPU(runtime.GOMAXPROCS(0))}
	s.SetCap(maxBandwidth)
	return s
}

// SetCap changes the cap, for migrations under way too.
func (s *Shared) SetCap(maxBandwidth uint64) {
	s.outflow.Set(maxBandwidth)
	s.inflow.Set(maxBandwidth)
}

func (s *Shared) now() flow.Time { return time.Since(s.began) }

// withCPU calls use with the model of the CPUs, which it first brings up to date.
func (s *Shared) withCPU(use func(flow.Time, *flow.CPU)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.now()
	if s.Load != nil && s.cpu.IsDue(now) {
		s.cpu.Loaded(now, s.Load())
	}
	use(now, s.cpu)
}

// measure does one stage's work on size bytes, and notes what that has cost.
func (s *Shared) measure(stage flow.Stage, size int, work func()) {
	if took := shrink.CPUTime(work); s.Load != nil {
		s.withCPU(func(_ flow.Time, cpu *flow.CPU) { cpu.Worked(stage, size, took) })
	}
}

// readLoad takes a host whose idle time is hidden to have none. Compression then keeps to the
// share that it may always have.
func readLoad() flow.Load {
	var own unix.Timespec
	var up, idle float64
	text, _ := os.ReadFile("/proc/uptime")
	_, _ = fmt.Sscan(string(text), &up, &idle)
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &own) // every Linux has this clock
	return flow.Load{Idle: time.Duration(idle * float64(time.Second)), Own: time.Duration(own.Nano())}
}

// Inflow is what the lanes of one session share at the destination.
type Inflow struct {
	shared *Shared
	share  *Share
}

// NewInflow returns that of a new session.
func (s *Shared) NewInflow() *Inflow { return &Inflow{s, s.inflow.Share()} }
