package bench

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// startMeter watches processor time and memory, until its result is called.
func (t *trial) startMeter() func(gibibytes float64) sample {
	sidecars := slices.Concat(t.sending, t.receiving)
	all := append(slices.Clone(sidecars), t.from.Process, t.to.Process)
	before := map[*lab.Process]time.Duration{}
	for _, p := range all {
		before[p] = cpu(p)
	}
	peaks := watchMemory(all, len(sidecars))
	return func(gibibytes float64) sample {
		result := peaks()
		used := func(processes ...*lab.Process) (perGiB float64) {
			for _, p := range processes {
				perGiB += (cpu(p) - before[p]).Seconds() / gibibytes
			}
			return perGiB
		}
		result[sourceQEMU], result[destinationQEMU] = used(t.from.Process), used(t.to.Process)
		for _, p := range slices.Concat(t.sending, t.receiving) {
			p.Wait()
		}
		result[sourceHelper], result[destinationHelper] = used(t.sending...), used(t.receiving...)
		result[allCPU] = (result[sourceQEMU] + result[sourceHelper] + result[destinationHelper] + result[destinationQEMU]) * gibibytes
		return result
	}
}

// cpu is finer than the ticks in /proc.
func cpu(p *lab.Process) time.Duration {
	const schedulerClock = 2
	var used unix.Timespec
	if p.Exited() || unix.ClockGettime(int32(^p.PID()<<3|schedulerClock), &used) != nil {
		p.Wait()
		return p.CPU()
	}
	return time.Duration(used.Nano())
}

// watchMemory samples the processes, of which the first few are sidecars. It takes a
// hundredth of a core at most, since the contenders need both.
func watchMemory(processes []*lab.Process, sidecars int) (peaks func() sample) {
	stop, stopped := make(chan struct{}), make(chan struct{})
	pins, own := make([]uint64, len(processes)), uint64(0)
	look := func() {
		for i, p := range processes {
			if pins[i] = max(pins[i], p.Memory("VmPin")); i < sidecars {
				own = max(own, p.Memory("RssAnon"))
			}
		}
	}
	go func() {
		defer close(stopped)
		for quickest := time.Hour; ; {
			began := time.Now()
			look()
			quickest = min(quickest, time.Since(began))
			select {
			case <-stop:
				return
			case <-time.After(max(20*time.Millisecond, 100*quickest)):
			}
		}
	}()
	return func() sample {
		close(stop)
		<-stopped
		result := sample{ownMemory: float64(own) / mib}
		for _, peak := range pins {
			result[pinned] += float64(peak) / mib
		}
		return result
	}
}
