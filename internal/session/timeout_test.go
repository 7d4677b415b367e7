package session

import (
	"errors"
	"math"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// noticed is how long a silence takes to be noticed.
const noticed = 4 * time.Second

func inBubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestByDefaultASessionOutlasts(t *testing.T) {
	for name, c := range map[string]struct {
		condition condition
		lasts     time.Duration
	}{
		"minutes of silence":                  {silent, 290 * time.Second},
		"minutes of silence in one direction": {oneWay, 290 * time.Second},
		"the same when no dial gets through":  {oneWayNoDials, 290 * time.Second},
		"a reset and 29 s of a dead link":     {down, 29 * time.Second},
		"4 s of refused dials":                {refusing, 4 * time.Second},
	} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, byDefault, byDefault)
			for range 2 { // a resumed connection must do as well as the first
				p.link.set(c.condition)
				time.Sleep(c.lasts)
				p.link.set(up)
				p.works()
				time.Sleep(10 * time.Second)
			}
		})
	}
}

func TestHowLongEachEndWaits(t *testing.T) {
	type end struct {
		after time.Duration
		text  string
	}
	both := func(after time.Duration, text string) [2]end { return [2]end{{after, text}, {after, text}} }
	for name, c := range map[string]struct {
		source, destination Config
		condition           condition
		ends                [2]end
	}{
		"5 minutes of silence by default": {byDefault, byDefault, silent, both(5*time.Minute+noticed, "within 5m0s: ")},
		"less for a peer that is gone": {byDefault, byDefault, refusing, [2]end{
			{5 * time.Second, "within 5s, since nothing listens"}, {30 * time.Second, "within 30s, since its connection was closed"},
		}},
		"the source's longer value beats a default":      {explicit(time.Hour), byDefault, refusing, both(time.Hour, "within 1h0m0s: ")},
		"the destination's longer value beats a default": {byDefault, explicit(time.Hour), refusing, both(time.Hour, "within 1h0m0s: ")},
		"a value that equals the default is explicit":    {explicit(5 * time.Minute), byDefault, refusing, both(5*time.Minute, "within 5m0s: ")},
		"0 beats a default":                              {byDefault, explicit(0), refusing, both(0, "lost the peer proxy: ")},
		"the lower of two values holds":                  {explicit(time.Hour), explicit(time.Minute), refusing, both(time.Minute, "within 1m0s: ")},
	} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, c.source, c.destination)
			began := time.Now()
			p.link.set(c.condition)
			after := func(e end) time.Duration { return max(0, e.after-time.Second/2) } // a heartbeat may have just gone by
			p.givesUp(&p.source.Session, began, after(c.ends[0]), c.ends[0].text)
			p.givesUp(&p.destination.Session, began, after(c.ends[1]), c.ends[1].text)
		})
	}
}

func TestRefusalsCountOnlyWhileNothingElseComesBetween(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		for _, c := range []condition{refusing, down, refusing, down, refusing} {
			p.link.set(c)
			time.Sleep(4 * time.Second)
		}
		p.link.set(up)
		p.works()
	})
}

func TestAFirstDialGivesUpOnAPeerThatIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, byDefault, byDefault)
		p.link.condition.Store(int32(refusing)) // the control lane stays up
		began := time.Now()
		_, err := p.source.Connect(t.Context(), 0, BesidePool, nil)
		if took := time.Since(began); !errors.Is(err, syscall.ECONNREFUSED) || took > 6*time.Second {
			t.Errorf("after %v: %v", took, err)
		}
	})
}

func TestAShorterWait(t *testing.T) {
	limit := func(s *Source) { s.LimitWait(3*time.Second, "the guest is throttled") }
	for name, c := range map[string]struct {
		config         Config
		before, during func(*Source)
		after          time.Duration
		text           string
	}{
		"applies to a default":             {byDefault, limit, nil, 3 * time.Second, "within 3s, since the guest is throttled: "},
		"leaves an explicit value alone":   {explicit(20 * time.Second), limit, nil, 20 * time.Second, "within 20s: "},
		"may come while the link is down":  {byDefault, nil, limit, 3 * time.Second, "within 3s, since"},
		"may be lifted then":               {byDefault, limit, func(s *Source) { s.LimitWait(0, "") }, 5 * time.Minute, "within 5m0s: "},
		"at switchover applies to a value": {explicit(time.Hour), func(s *Source) { s.SetSwitchover(true) }, nil, 3 * time.Second, "within 3s of switchover: "},
	} {
		inBubble(t, name, func(t *testing.T) {
			p := newPair(t, c.config, byDefault)
			if c.before != nil {
				c.before(p.source)
			}
			began := time.Now()
			p.link.set(down)
			time.Sleep(2 * time.Second)
			if c.during != nil {
				c.during(p.source)
			}
			p.givesUp(&p.source.Session, began, c.after, c.text)
		})
	}
}

func TestAPeersTimeoutCannotOverflow(t *testing.T) {
	for _, ms := range []int64{math.MaxInt64, math.MinInt64} {
		if got := byDefault.timeout().agree(ms, false); got.limit < 0 {
			t.Errorf("%d ms gives %v", ms, got.limit)
		}
	}
}
