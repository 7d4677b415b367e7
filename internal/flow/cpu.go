package flow

import "time"

// Stage is a kind of work on a batch. The codecs are in the order of their strength.
type Stage uint8

// The stages.
const (
	Raw Stage = iota
	Fast
	Strong
	Digest
)

const (
	// LoadPeriod is the least time between two samples of the load. Linux counts idle time in steps of 10 ms.
	LoadPeriod = 50 * time.Millisecond
	// ownShare is the part of the CPUs that the proxy may use even if others want them, in all.
	ownShare = 1. / 3
	// reserve is the part that compression leaves idle. A link that runs on this host's CPUs then
	// never gives way to it, as software RDMA or a software tunnel would.
	reserve = 1. / 32
	// creditTime is for how long unused CPU time stays to be had.
	creditTime = 100 * time.Millisecond
	// costMemory is the bytes over which a stage's cost is averaged.
	costMemory = 4 << 20
)

// Load is the CPU time of a host since any fixed moment, summed over its cores.
type Load struct {
	Idle time.Duration
	// Own is this process's.
	Own time.Duration
}

// CPU shares out the time for compression among all of a process's migrations.
type CPU struct {
	cores float64
	// cost is a stage's CPU seconds for a byte.
	cost [Digest + 1]float64

	// These are in cores, over the last period: how much compression may take, how much was
	// idle, and what the process needed for all else.
	allowance, idle, carrying float64
	// credit is the CPU seconds that compression may still spend, as of creditAt.
	credit   float64
	creditAt Time

	load   Load
	loadAt Time
	spent  time.Duration // on compression since then
}

// NewCPU returns the model of so many cores.
func NewCPU(cores int) *CPU {
	n := float64(cores)
	return &CPU{cores: n, allowance: ownShare * n, idle: n, cost: [...]float64{Fast: 1 / 1e9, Strong: 1 / 250e6, Digest: 1 / 2e9}}
}

// IsDue says whether it is time for Loaded.
func (c *CPU) IsDue(now Time) bool { return now-c.loadAt >= LoadPeriod }

// Loaded takes a sample of the load.
func (c *CPU) Loaded(now Time, load Load) {
	c.earn(now)
	elapsed := now - c.loadAt
	inCores := func(d time.Duration) float64 { return d.Seconds() / elapsed.Seconds() }
	if c.load != (Load{}) {
		idle, carrying := inCores(load.Idle-c.load.Idle), inCores(load.Own-c.load.Own-c.spent)
		approach(&c.idle, idle, elapsed, steadyMemory)
		// Until this has caught up with a migration that begins, compression takes time that the pages need.
		approach(&c.carrying, carrying, elapsed, creditTime)
		// A long batch is booked when it ends, so one period can seem to have used more than it was allowed.
		used := min(inCores(c.spent)*growth, c.allowance)
		c.allowance = max(0, ownShare*c.cores-c.carrying, min(used+idle-reserve*c.cores, c.cores))
	}
	c.load, c.loadAt, c.spent = load, now, 0
}

// Worked takes the CPU time that a stage has needed for size bytes.
func (c *CPU) Worked(stage Stage, size int, took time.Duration) {
	c.cost[stage] += (took.Seconds() - c.cost[stage]*float64(size)) / float64(max(size, costMemory))
	if stage != Digest {
		c.credit -= took.Seconds()
		c.spent += took
	}
}

func (c *CPU) earn(now Time) {
	c.credit = min(c.credit+c.allowance*(now-c.creditAt).Seconds(), c.allowance*creditTime.Seconds())
	c.creditAt = now
}

// allowed returns the strongest codec that there is CPU time for, for the whole of a batch. The fast one saves
// far more in a second, so the strong one gets only what is left over.
func (c *CPU) allowed(now Time, size int) Stage {
	c.earn(now)
	switch {
	case c.credit <= c.time(Fast, size).Seconds():
		return Raw
	case c.credit < max(c.time(Strong, size).Seconds(), c.allowance*creditTime.Seconds()/2):
		return Fast
	}
	return Strong
}

func (c *CPU) time(stage Stage, size int) time.Duration {
	return seconds(c.cost[stage] * float64(size))
}

// Busy returns the share of the CPUs that the process has needed of late, compression aside.
func (c *CPU) Busy() float64 { return c.carrying / c.cores }

// canDigest says whether the proxy's own share could digest several times what a link carries.
func (c *CPU) canDigest(rate float64) bool {
	const margin = 10
	return margin*rate*c.cost[Digest] < ownShare*c.cores
}

// isExhausted says whether the host has no time left, and carrying pages is a large part of that.
func (c *CPU) isExhausted() bool {
	const scarce = 1. / 8

	return c.idle < scarce*c.cores && c.carrying > scarce*c.cores
}
