package source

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
	forecast
	now                    sample
	left, dirtied          uint64
	hot, dirtyRate, linkAt uint64
}

func newPrecopy(size, hot, dirtyRate, link uint64) *precopy {
	return &precopy{
		now:  sample{at: time.Unix(1, 0), pass: 1},
		left: size * forecastMiB, hot: hot * forecastMiB, dirtyRate: dirtyRate * forecastMiB, linkAt: link * forecastMiB,
	}
}

// run returns early once what is left would cross in one step.
func (p *precopy) run(d time.Duration) (ended bool) {
	const stepsASecond = uint64(time.Second / forecastStep)
	for range d / forecastStep {
		sent := min(p.left, p.linkAt/stepsASecond)
		if p.now.outage {
			sent = 0
		}
		p.now.at, p.now.sent, p.left = p.now.at.Add(forecastStep), p.now.sent+sent, p.left-sent
		p.dirtied = min(p.hot, p.dirtied+p.dirtyRate/stepsASecond)
		if p.left == 0 {
			p.now.pass, p.now.dirtyRate, p.left, p.dirtied = p.now.pass+1, p.dirtyRate, p.dirtied, 0
			if p.left <= p.linkAt/stepsASecond {
				return true
			}
		}
		p.note(p.now)
	}
	return false
}

func TestTheTimeLeftCountsThePassesToCome(t *testing.T) {
	for _, dirtyRate := range []uint64{0, 20, 50} {
		p := newPrecopy(1000, 1000, dirtyRate, 100)
		p.now.dirtyRate = p.dirtyRate
		p.run(3 * time.Second)
		told, known := p.timeLeft(p.left)
		began := p.now.at
		for !p.run(forecastStep) {
			if !p.converging() {
				t.Fatalf("at %d MiB/s, it is said not to converge in pass %d", dirtyRate, p.now.pass)
			}
		}
		if took := p.now.at.Sub(began); !known || (told-took).Abs() > took/10 {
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
		if _, known := c.p.timeLeft(c.p.left); c.p.converging() || known {
			t.Errorf("%s: it is said to converge", name)
		}
		c.p.now.settled = true
		c.p.run(forecastStep)
		if _, known := c.p.timeLeft(c.p.left); !known {
			t.Errorf("%s: once the guest has stopped, no time is told", name)
		}
	}
}

func TestAnOutageIsNotTheGuestsFault(t *testing.T) {
	p := newPrecopy(1000, 100, 30, 100)
	p.run(10500 * time.Millisecond)
	p.now.outage = true
	p.run(time.Minute)
	if _, known := p.timeLeft(p.left); known {
		t.Error("a time is told while the link is down")
	}
	p.now.outage = false
	for !p.run(forecastStep) {
		if !p.converging() {
			t.Fatalf("it is said not to converge in pass %d", p.now.pass)
		}
	}
}
