package lane

import (
	"context"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/flow"
)

// These tests run on a model of a link, where the CPUs take no time. They show the logic only.

const ms = time.Millisecond

func TestTheWindowFillsTheLinkAndQueuesLittle(t *testing.T) {
	const budget = 20 * ms
	for name, c := range map[string]struct {
		rate      float64
		roundTrip time.Duration
		lanes     int
		tight     bool
		queue     time.Duration
	}{
		"100 Mbit/s":                {12.5e6, ms / 5, 1, false, 3 * budget / 2},
		"100 Mbit/s on eight lanes": {12.5e6, ms / 5, 8, false, 3 * budget / 2},
		"a gigabit on 32 lanes":     {125e6, ms / 5, 32, false, 3 * budget / 2},
		"a gigabit":                 {125e6, ms / 5, 2, false, 3 * budget / 2},
		"a long gigabit":            {125e6, 50 * ms, 2, false, 2 * budget},
		"a gigabit in postcopy":     {125e6, ms / 5, 1, true, 3 * ms},
		"a long link in postcopy":   {125e6, 10 * ms, 1, true, 6 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, k := &path{rate: c.rate, roundTrip: c.roundTrip}, NewLink(unmetered(0), Off)
				goal := flow.Goal{Downtime: 16 * budget, Senders: c.lanes}
				if c.tight {
					goal.Phase = flow.Postcopy
				}
				k.Steer(goal)
				pool := newPool(t, k, p, c.lanes, peer{})
				var feeding sync.WaitGroup
				defer feeding.Wait()
				for range c.lanes {
					feeding.Go(func() { feed(t, pool, noise(), 1500*ms) })
				}
				time.Sleep(time.Second)
				checkFullAndShort(t, p, c.rate, c.queue)
			})
		})
	}
}

// checkFullAndShort watches a path for half a second.
func checkFullAndShort(t *testing.T, p *path, rate float64, limit time.Duration) {
	t.Helper()
	var longest time.Duration
	_, before := p.look()
	for range 500 {
		time.Sleep(ms)
		queue, _ := p.look()
		longest = max(longest, queue)
	}
	_, after := p.look()
	if busy := float64(after-before) * 2 / rate; busy < 0.88 || longest > limit {
		t.Errorf("the link is busy for %.2f of the time, and a byte waits up to %v for it", busy, longest)
	}
}

func TestTheWindowFollowsALinkThatChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &path{rate: 50e6, roundTrip: ms}
		pool := newPool(t, NewLink(unmetered(0), Off), p, 1, peer{})
		var feeding sync.WaitGroup
		defer feeding.Wait()
		feeding.Go(func() { feed(t, pool, noise(), 8*time.Second) })
		time.Sleep(500 * ms)
		p.set(5e6, ms)
		time.Sleep(time.Second)
		checkFullAndShort(t, p, 5e6, 30*ms)
		p.set(20e6, 60*ms)
		time.Sleep(5 * time.Second)
		checkFullAndShort(t, p, 20e6, 45*ms)
	})
}

// A device gives a connection up after about half a second without an acknowledgement.
func TestASlowRDMALinkHasAShortQueueToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rate = 3e6
		p, k := &path{rate: rate, roundTrip: ms}, NewLink(unmetered(0), Off)
		pool := newPool(t, k, p, 16, peer{})
		var feeding sync.WaitGroup
		defer feeding.Wait()
		feeding.Go(func() { feed(t, pool, noise(), 2*time.Second) })
		time.Sleep(500 * ms)
		checkFullAndShort(t, p, rate, 100*ms)
	})
}

func TestTheQueueStaysShortWhenPagesStopShrinking(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rate = 12.5e6
		p := &path{rate: rate, roundTrip: ms}
		pool := newPool(t, NewLink(unmetered(0), Auto), p, 1, peer{})
		feed(t, pool, text(), 200*ms)
		var feeding sync.WaitGroup
		defer feeding.Wait()
		feeding.Go(func() { feed(t, pool, noise(), 500*ms) })
		checkFullAndShort(t, p, rate, 30*ms)
	})
}

func TestPagesAreCompressedJustWhileTheLinkIsTheLimit(t *testing.T) {
	const slow, fast = 12.5e6, 150e6
	for name, c := range map[string]struct {
		before, rate float64
		data         []byte
		peerPerByte  float64
		compressed   bool
	}{
		"on a slow link":                   {slow, slow, text(), 0, true},
		"not if they do not shrink":        {slow, slow, noise(), 0, false},
		"not on a link beyond the CPUs":    {fast, fast, text(), 0, false},
		"not if the peer is the limit":     {fast, fast, text(), 50, false},
		"once a fast link has turned slow": {fast, slow, text(), 0, true},
		"not once a slow link has sped up": {slow, fast, text(), 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				shared := unmetered(0)
				p, k := &path{rate: c.before, roundTrip: ms / 5}, NewLink(shared, Auto)
				// It takes all of this host's CPUs to carry pages at the fast rate. The real work is not counted.
				var load flow.Load
				var at flow.Time
				shared.Load = func() flow.Load {
					all := (shared.now() - at) * time.Duration(runtime.GOMAXPROCS(0))
					if at = shared.now(); p.rate == fast && c.peerPerByte == 0 {
						load.Own += 2 * all
					} else {
						load.Idle += 100 * all
					}
					return load
				}
				pool := newPool(t, k, p, 1, peer{sink: slowSink(c.peerPerByte)})
				// lasting keeps the bytes few, since the work on them takes real time.
				lasting := func(rate float64, d time.Duration) time.Duration {
					if rate == fast && c.peerPerByte == 0 {
						return min(d, 300*ms)
					}
					return d
				}
				feed(t, pool, noise(), lasting(c.before, 100*ms))
				p.set(c.rate, ms/5)
				feed(t, pool, noise(), lasting(c.rate, 1500*ms))
				saved := k.Saved.Load()
				sent := feed(t, pool, c.data, lasting(c.rate, 100*ms))
				if share := float64(k.Saved.Load()-saved) / float64(sent); c.compressed && share < 0.5 || !c.compressed && share > 0 {
					t.Errorf("compression has saved %.2f of the bytes", share)
				}
			})
		})
	}
}

func TestMigrationsShareACapEquallyAndFollowItsChange(t *testing.T) {
	for _, side := range []string{"source", "destination"} {
		t.Run("at the "+side, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				shared, paths := unmetered(4<<20), [2]*path{}
				var feeding sync.WaitGroup
				defer feeding.Wait()
				for i, lanes := range []int{1, 6} {
					paths[i] = &path{rate: 1e9, roundTrip: ms}
					k, far := NewLink(shared, Off), peer{}
					if side == "destination" {
						k, far = NewLink(unmetered(0), Off), peer{shared: shared}
					}
					pool := newPool(t, k, paths[i], lanes, far)
					for range lanes {
						feeding.Go(func() { feed(t, pool, noise(), time.Duration(2+i)*3*time.Second) })
					}
				}
				expect := func(mibs ...float64) {
					t.Helper()
					time.Sleep(time.Second)
					_, first := paths[0].look()
					_, second := paths[1].look()
					time.Sleep(2 * time.Second)
					for i, before := range []int{first, second} {
						_, after := paths[i].look()
						if got := float64(after-before) / (2 << 20); math.Abs(got-mibs[i]) > 0.1*mibs[i]+0.01 {
							t.Errorf("migration %d gets %.2f MiB/s, not %.2f", i, got, mibs[i])
						}
					}
				}
				expect(2, 2)
				shared.SetCap(10 << 20)
				expect(5, 5)
				expect(0, 10) // the first has ended
			})
		})
	}
}

func TestALaneUnderATinyCapLivesAndWakesWhenThatIsLifted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := NewLink(unmetered(0), Off)
		k.Cap.Set(1)
		pool := newPool(t, k, &path{rate: 1e9}, 1, peer{})
		defer time.AfterFunc(time.Minute, func() { k.Cap.Set(0) }).Stop()
		b, began := NewBatch(), time.Now()
		b.AddPages(0, 0, noise())
		if err := pool.Submit(t.Context(), b); err != nil {
			t.Fatal(err)
		}
		if err := pool.Drain(t.Context()); err != nil || time.Since(began).Round(time.Second) != time.Minute {
			t.Errorf("the batch has crossed after %v: %v", time.Since(began), err)
		}
	})
}

func TestAnOutageIsNotTakenForASlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		p, k := &path{rate: 12.5e6, roundTrip: ms}, NewLink(unmetered(0), Off)
		pool, ends := NewPool(k, nil), [...]*Lane{{Link: k}, {Pages: slowSink(0)}}
		pool.Add(ends[0])
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		connect := func() (abort func()) {
			there, back := p.connect(ctx)
			running.Go(func() { _ = ends[0].Run(ctx, there, 0) })
			running.Go(func() { _ = ends[1].Run(ctx, back, 0) })
			return there.abort
		}
		abort := connect()
		feed(t, pool, noise(), time.Second)
		before := k.Plan().Window
		abort()
		running.Wait()
		time.Sleep(30 * time.Second)
		connect()
		if err := pool.Drain(ctx); err != nil || k.Plan().Window < before*3/4 {
			t.Errorf("the window was %d bytes, and is %d: %v", before, k.Plan().Window, err)
		}
	})
}

// countingSink counts the batches by their bytes.
type countingSink struct {
	slowSink
	empty, small *atomic.Int32
}

func (s countingSink) Count(bytes Tally) error {
	if bytes.Direct == 0 {
		s.empty.Add(1)
	} else if bytes.Direct < flow.MinBatch {
		s.small.Add(1)
	}
	return nil
}

// A channel fills batches long before they are sent, so a probe that changed their size would make many small ones.
func TestAProbeIsOneEmptyBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := countingSink{empty: new(atomic.Int32), small: new(atomic.Int32)}
		pool := newPool(t, NewLink(unmetered(0), Off), &path{rate: 12.5e6, roundTrip: ms}, 4, peer{sink: sink})
		feed(t, pool, noise(), 7*time.Second)
		if sink.empty.Load() != 3 || sink.small.Load() > 0 {
			t.Errorf("7 s have had %d empty batches and %d small ones", sink.empty.Load(), sink.small.Load())
		}
	})
}

// socket is a connection that always has so many bytes outgoing.
type socket struct {
	*conn
	outgoing int
}

func (s socket) Outgoing() int { return s.outgoing }

func TestTheSocketsCountOnlyIfEveryLaneHasOne(t *testing.T) {
	k, p := NewLink(unmetered(0), Auto), &path{rate: 125e6}
	defer k.Close()
	ended, end := context.WithCancel(t.Context())
	end()
	near, _ := p.connect(ended)
	first, second := &Lane{Link: k}, &Lane{Link: k}
	for _, step := range []struct {
		name string
		lane *Lane
		conn fabric.Conn
		want int
	}{
		{"one lane", first, socket{near, 100}, 100},
		{"a second one on RDMA", second, near, flow.Unlimited},
		{"that one after its fall back to TCP", second, socket{near, 20}, 120},
	} {
		_ = step.lane.Run(ended, step.conn, 0)
		_ = step.lane.Finish()
		if got := k.outgoing(); got != step.want {
			t.Errorf("%s: %d bytes are outgoing, not %d", step.name, got, step.want)
		}
	}
}
