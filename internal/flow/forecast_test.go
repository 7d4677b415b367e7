package flow

import (
	"testing"
	"time"
)

const (
	forecastMiB  = 1 << 20
	forecastStep = 100 * time.Millisecond
)

// precopy plays a migration whose guest dirties its hot memory at a rate.
type precopy struct {
	Forecast
	now                    Sample
	left, dirtied          uint64
	hot, dirtyRate, linkAt uint64
}

func newPrecopy(size, hot, dirtyRate, link uint64) *precopy {
	return &precopy{
		now:  Sample{At: time.Unix(1, 0), Pass: 1},
		left: size * forecastMiB, hot: hot * forecastMiB, dirtyRate: dirtyRate * forecastMiB, linkAt: link * forecastMiB,
	}
}

// run returns early once what is left would cross in one step.
func (p *precopy) run(d time.Duration) (ended bool) {
	const stepsASecond = uint64(time.Second / forecastStep)
	for range d / forecastStep {
		sent := min(p.left, p.linkAt/stepsASecond)
		if p.now.Outage {
			sent = 0
		}
		p.now.At, p.now.Sent, p.left = p.now.At.Add(forecastStep), p.now.Sent+sent, p.left-sent
		p.dirtied = min(p.hot, p.dirtied+p.dirtyRate/stepsASecond)
		if p.left == 0 {
			p.now.Pass, p.now.DirtyRate, p.left, p.dirtied = p.now.Pass+1, p.dirtyRate, p.dirtied, 0
			if p.left <= p.linkAt/stepsASecond {
				return true
			}
		}
		p.Note(p.now)
	}
	return false
}

func TestTheTimeLeftCountsThePassesToCome(t *testing.T) {
	for _, dirtyRate := range []uint64{0, 20, 50} {
		p := newPrecopy(1000, 1000, dirtyRate, 100)
		p.now.DirtyRate = p.dirtyRate
		p.run(3 * time.Second)
		told, known := p.TimeLeft(p.left)
		began := p.now.At
		for !p.run(forecastStep) {
			if !p.Converging() {
				t.Fatalf("at %d MiB/s, it is said not to converge in pass %d", dirtyRate, p.now.Pass)
			}
		}
		if took := p.now.At.Sub(began); !known || (told-took).Abs() > took/10 {
			t.Errorf("at %d MiB/s, %v were told (%t), and it took %v", dirtyRate, told, known, took)
		}
	}
}

func TestAMigrationThatDoesNotConvergeHasNoTimeLeft(t *testing.T) {
	for name, c := range map[string]struct {
		p      *precopy
		within time.Duration
	}{
		"passes that do not shrink":         {newPrecopy(500, 50, 200, 100), 10 * time.Second},
		"a large guest, in its second pass": {newPrecopy(10_000, 10_000, 200, 100), 115 * time.Second},
	} {
		c.p.run(c.within)
		if _, known := c.p.TimeLeft(c.p.left); c.p.Converging() || known {
			t.Errorf("%s: it is said to converge", name)
		}
		c.p.now.Settled = true
		c.p.run(forecastStep)
		if _, known := c.p.TimeLeft(c.p.left); !known {
			t.Errorf("%s: once the guest has stopped, no time is told", name)
		}
	}
}

func TestAnOutageIsNotTheGuestsFault(t *testing.T) {
	p := newPrecopy(1000, 100, 30, 100)
	p.run(10500 * time.Millisecond)
	p.now.Outage = true
	p.run(time.Minute)
	if _, known := p.TimeLeft(p.left); known {
		t.Error("a time is told while the link is down")
	}
	p.now.Outage = false
	for !p.run(forecastStep) {
		if !p.Converging() {
			t.Fatalf("it is said not to converge in pass %d", p.now.Pass)
		}
	}
}

// A large guest's pass takes 20 s, which is longer than the forecast otherwise waits.
func TestAHigherLimitGetsTwoPassesIfItMayBeEnough(t *testing.T) {
	p := newPrecopy(2000, 2000, 200, 100)
	p.now.Downtime = DefaultDowntime
	p.run(70 * time.Second)
	if needed := p.NeededDowntime(); p.Converging() || needed < 20*time.Second || needed > 30*time.Second {
		t.Fatalf("it is said to converge: %t, or to need %v", p.Converging(), needed)
	}
	p.now.Downtime = time.Second
	if p.run(time.Second); p.Converging() {
		t.Error("a limit that is far too low is given a try")
	}
	p.now.Downtime = 15 * time.Second
	if p.run(20 * time.Second); !p.Converging() {
		t.Error("the limit is given up before QEMU has judged a whole pass by it")
	}
	if p.run(30 * time.Second); p.Converging() {
		t.Error("the limit is never given up")
	}
}

func TestThePassesShowTheDirtyRateWhereQEMUDoesNot(t *testing.T) {
	p := newPrecopy(1000, 1000, 50, 100)
	var silent Forecast
	for p.now.Pass < 4 {
		p.run(forecastStep)
		sample := p.now
		sample.DirtyRate = 0
		if silent.Note(sample); p.now.Pass < 3 && silent.DirtyRate() != 0 {
			t.Fatalf("a rate is told in pass %d, before any has sent dirty pages to its end", p.now.Pass)
		}
	}
	if rate := silent.DirtyRate() / forecastMiB; rate < 48 || rate > 52 {
		t.Errorf("it is %d MiB/s, not 50", rate)
	}
}
