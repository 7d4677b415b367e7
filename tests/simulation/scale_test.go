package simulation

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
)

const (
	mib, gib, tib = 1 << 20, 1 << 30, 1 << 40
	gigabit       = 1e9 / 8
	// copyRate is what a lane's core is taken to copy into a guest, in bytes a second.
	copyRate = 3 * gib
	// scaleCores is how many each host has.
	scaleCores = 16
)

// firstPass is a large guest's, on a model of a NIC. The real session, router, registrar, lanes
// and engine carry it. No page moves, and QEMU is left out: its channels are never the limit.
type firstPass struct {
	nic.Settings
	size            uint64
	lanes, channels int
	// private memory is all staged, and a file on a disk cannot be pinned.
	private, onDisk bool
	pinning         rdmaproto.Pinning
	// holds says whether the MiB at an offset has data. Without it, all do.
	holds func(offset uint64) bool
	// rewritten is how many bytes at the start come again, after the device has lost its on-demand pages.
	rewritten uint64
}

// passResult is in virtual time.
type passResult struct {
	share         float64 // of the link's rate
	data, written uint64
	block         rdmaproto.Block
	reconnects    int
	waited        time.Duration // for keys, by all lanes together
	far           nic.Usage
}

func (r passResult) String() string {
	return fmt.Sprintf("%.2f of the link; %d of %d MiB written; %d regions; %d MiB pinned; stalled for %v; %d reconnects; %s: %s",
		r.share, r.written/mib, r.data/mib, r.far.PeakRegions, r.far.PeakTargets/mib, r.far.Stalled, r.reconnects, r.block.Placement, r.block.Reason)
}

// reserve returns addresses that take no memory.
func reserve(t *testing.T, size uint64, access int) []byte {
	mem, err := unix.Mmap(-1, 0, int(size), access, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	return mem
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var quiet = slog.New(slog.DiscardHandler)

// serveOn runs a server at the far host until the test ends, and returns the near host's settings.
func serveOn(t *testing.T, network *nic.Network, far session.Config, admit func(*session.Destination) session.Handler) session.Config {
	port := newListener()
	far.Transport, far.RDMA, far.Shared = session.RDMA, network.Far.Provider(), unmetered(0)
	server := session.Server{Config: func() session.Config { return far }, Log: quiet}
	server.Admit = func(_ context.Context, s *session.Destination) (session.Handler, error) { return admit(s), nil }
	var serving sync.WaitGroup
	serving.Go(func() { server.Serve(t.Context(), port) })
	t.Cleanup(func() {
		_ = port.Close()
		serving.Wait()
		wantTidy(t, network)
	})
	way := shape{buffer: 4 * mib, delay: func([]byte) time.Duration { return network.RoundTrip / 2 }}
	return session.Config{Transport: session.RDMA, RDMA: network.Near.Provider(), ResumeTimeout: far.ResumeTimeout, Shared: unmetered(0),
		Dial: func(context.Context, string) (net.Conn, error) { return port.dial(way, way) }}
}

func wantTidy(t *testing.T, network *nic.Network) {
	// On iWARP, a dial that is given up is closed in the background.
	for began := time.Now(); network.IWARP && network.Near.Usage().Held > 0 && time.Since(began) < network.GiveUp+10*time.Second; {
		time.Sleep(100 * time.Millisecond)
	}
	if near, far, faults := network.Near.Usage(), network.Far.Usage(), network.Faults(); near.Held+far.Held > 0 || faults != nil {
		t.Errorf("the devices are left with %d and %d objects, and have been misused so: %q", near.Held, far.Held, faults)
	}
}

func (p firstPass) run(t *testing.T) (result passResult) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(scaleCores))
	p.Cores, p.Hollow, p.lanes, p.channels = scaleCores, true, cmp.Or(p.lanes, 8), cmp.Or(p.channels, 8)
	p.RoundTrip = cmp.Or(p.RoundTrip, 50*time.Microsecond)
	synctest.Test(t, func(t *testing.T) {
		network, guest := nic.New(p.Settings), reserve(t, p.size, unix.PROT_NONE)
		var far *passHandler
		config := serveOn(t, network, session.Config{ResumeTimeout: time.Minute}, func(s *session.Destination) session.Handler {
			far = &passHandler{firstPass: p, session: s, guest: guest, registrar: placement.NewRegistrar(p.pinning, new(placement.Budget), s.Domains)}
			return far
		})
		config.Compress = lane.Off
		s, err := session.Dial(t.Context(), config, "far:1", rdmaproto.Hello{}, quiet)
		must(t, err)
		defer s.Close()
		began := time.Now()
		if err := p.send(t, s, network, &result); err != nil {
			t.Error(err)
		}
		result.share = float64(result.data) / time.Since(began).Seconds() / float64(p.Rate)
		result.block, result.reconnects, result.far = far.registrar.Blocks()[0], s.Status().Reconnects, network.Far.Usage()
		far.ended.Store(true)
		s.ExpectEnd()
	})
	t.Log(result)
	return result
}

func (p firstPass) send(t *testing.T, s *session.Source, network *nic.Network, result *passResult) error {
	ctx, stop := notify.Join(t.Context(), s.Context())
	defer stop(nil)
	if err := s.GrowPool(ctx, p.lanes); err != nil {
		return err
	}
	var table rdmaproto.Table
	if err := s.Call(ctx, rdmaproto.Blocks{}, &table); err != nil {
		return err
	}
	router, err := placement.NewRouter(table, s.Window)
	if err != nil {
		return err
	}
	go func() { stop(router.Serve(ctx, s.Call)) }()
	s.Pool.Router = router
	s.Link.Steer(flow.Goal{Downtime: flow.DefaultDowntime, Left: float64(p.size) * 1000})

	var next, data atomic.Uint64
	var channels errgroup.Group
	_, ringSize := s.Rings(p.channels)
	for range p.channels {
		ring := &hollowRing{reserve(t, uint64(ringSize), unix.PROT_READ), make(chan struct{}, ringSize/mib)}
		channels.Go(func() (err error) {
			var lagging []*lane.Batch
			for offset := next.Add(mib) - mib; err == nil && (offset < p.size || len(lagging) > 0); offset = next.Add(mib) - mib {
				if offset < p.size && (p.holds == nil || p.holds(offset)) {
					b := lane.NewBatch()
					b.Ring, b.Pass, err = ring, 1, ring.take(ctx)
					b.AddPages(0, offset, ring.memory[:mib])
					s.Pool.Expect(b)
					data.Add(mib)
					lagging = append(lagging, b)
				}
				if err == nil && (len(lagging)*mib > min(router.Lag(), ringSize/2) || offset >= p.size) {
					err, lagging = s.Pool.Submit(ctx, lagging[0]), lagging[1:]
				}
			}
			return err
		})
	}
	err = cmp.Or(channels.Wait(), s.Pool.Drain(ctx))
	if err == nil && p.rewritten > 0 {
		network.Evict()
		err = p.sendAgain(ctx, s.Pool, &hollowRing{reserve(t, mib, unix.PROT_READ), make(chan struct{}, 1)})
	}
	result.data, result.written = data.Load(), s.Pool.Written.Load()
	result.waited = time.Duration(router.Waited.Load())
	return err
}

// sendAgain is a second pass.
func (p firstPass) sendAgain(ctx context.Context, pool *lane.Pool, ring *hollowRing) (err error) {
	pool.Barrier()
	for offset := uint64(0); offset < p.rewritten && err == nil; offset += mib {
		b := lane.NewBatch()
		b.Ring, b.Pass, err = ring, 2, ring.take(ctx)
		b.AddPages(0, offset, ring.memory)
		pool.Expect(b)
		err = cmp.Or(err, pool.Submit(ctx, b))
	}
	return cmp.Or(err, pool.Drain(ctx))
}

// hollowRing has room for so many batches of a MiB, and no data.
type hollowRing struct {
	memory []byte
	held   chan struct{}
}

func (r *hollowRing) Memory() []byte { return r.memory }
func (r *hollowRing) Release(uint64) { <-r.held }

func (r *hollowRing) take(ctx context.Context) error {
	select {
	case r.held <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// passHandler is the destination of a first pass.
type passHandler struct {
	firstPass
	session   *session.Destination
	guest     []byte
	registrar *placement.Registrar
	requests  atomic.Int64
	ended     atomic.Bool
}

func (h *passHandler) Describe(*rdmaproto.Welcome) {}
func (h *passHandler) Stream(int) lane.Sink        { return nil }
func (h *passHandler) Pages() lane.PageSink        { return copier{} }

func (h *passHandler) handle(in session.Incoming) {
	h.requests.Add(1)
	go func() {
		defer h.requests.Add(-1)
		reply, err := h.answer(in)
		if err != nil {
			h.session.Abort(rdmaproto.Failure{Cause: err.Error()})
		} else {
			_ = in.Reply(h.session.Context(), reply) // the source may have all that it needs
		}
	}()
}

func (h *passHandler) answer(in session.Incoming) (any, error) {
	var request rdmaproto.Register
	if in.Type == request.Type() {
		if err := in.Decode(&request); err != nil {
			return nil, err
		}
		return h.registrar.Register(request)
	}
	block := &ramblocks.Block{Memory: h.guest, FileSystem: "tmpfs"}
	switch {
	case h.private:
		block = nil
	case h.onDisk:
		block.FileSystem = "ext4"
	case !h.Holes:
		block.Extents = []ramblocks.Extent{{Length: h.size}}
	}
	return h.registrar.Table([]rdmaproto.Block{{Size: h.size, Placement: rdmaproto.Staged}}, []ramblocks.Result{{Block: block}}), nil
}

func (h *passHandler) Run(ctx context.Context) {
	go func() {
		for in, err := h.session.Receive(ctx); err == nil; in, err = h.session.Receive(ctx) {
			h.handle(in)
		}
	}()
	for !h.ended.Load() || h.requests.Load() > 0 {
		time.Sleep(10 * time.Millisecond)
	}
	_ = h.registrar.Close() // the model counts what is left
	h.session.Close()
}

// copier takes the time that a core would need for staged pages.
type copier struct{}

func (copier) Count(lane.Tally) error { return nil }

func (copier) Pages(frame *rdmaproto.Frame) error {
	time.Sleep(time.Duration(len(frame.Payload)) * time.Second / copyRate)
	return nil
}

// linkOf returns the settings of a link with that rate and round trip.
func linkOf(profile nic.Profile, gigabits uint64, roundTrip time.Duration) nic.Settings {
	return nic.Settings{Profile: profile, Rate: gigabits * gigabit, RoundTrip: roundTrip}
}

func withHoles(s nic.Settings) nic.Settings {
	s.Holes = true
	return s
}

// TestModelFillsTheLink shows that no window and no registration stalls a pass. The model has no cost
// for QEMU or for encryption, so its rate says nothing about hardware.
func TestModelFillsTheLink(t *testing.T) {
	for _, c := range []struct {
		name  string
		pass  firstPass
		least float64
	}{
		{"preallocated, 400 Gbit", firstPass{Settings: linkOf(nic.MLX5, 400, 0), size: 8 * gib}, 0.9},
		{"preallocated, 400 Gbit, few regions", firstPass{Settings: linkOf(nic.BnxtRE, 400, 0), size: 8 * gib}, 0.9},
		{"private, 100 Gbit, 1 ms", firstPass{Settings: linkOf(nic.MLX5, 100, time.Millisecond), size: 4 * gib, private: true}, 0.8},
		{"shared, 100 Gbit, 10 ms", firstPass{Settings: linkOf(nic.MLX5, 100, 10*time.Millisecond), size: 16 * gib}, 0.8},
		{"shared, 100 Gbit, 10 ms, two channels", firstPass{Settings: linkOf(nic.MLX5, 100, 10*time.Millisecond), size: 16 * gib, channels: 2}, 0.8},
		{"holes, 100 Gbit", firstPass{Settings: withHoles(linkOf(nic.BnxtRE, 100, 0)), size: 8 * gib}, 0.8},
	} {
		t.Run(c.name, func(t *testing.T) {
			r, maxRegions := c.pass.run(t), int(min(32768, c.pass.size/(2*mib)))
			if r.share < c.least || r.far.PeakRegions >= maxRegions || !c.pass.private && r.written < r.data*9/10 {
				t.Error("the link is not filled")
			}
		})
	}
}

func TestModelASparseGuestStaysSparse(t *testing.T) {
	for name, holds := range map[string]func(uint64) bool{
		"every other MiB":              func(offset uint64) bool { return offset/mib%2 == 0 },
		"short dense runs":             func(offset uint64) bool { return offset%gib < 48*mib },
		"long dense runs":              func(offset uint64) bool { return offset%(4*gib) < gib },
		"a dense start, then a little": func(offset uint64) bool { return offset < 2*gib || offset%(64*mib) == 0 },
	} {
		t.Run(name, func(t *testing.T) {
			r := firstPass{Settings: withHoles(linkOf(nic.MLX5, 100, 0)), size: 8 * gib, holds: holds}.run(t)
			if r.far.PeakTargets > r.data+r.data/7 {
				t.Error("holes are filled")
			}
		})
	}
}

func TestModelTheBudgetHolds(t *testing.T) {
	const budget = 512 * mib
	for _, holes := range []bool{false, true} {
		p := firstPass{Settings: linkOf(nic.MLX5, 100, 0), size: 4 * gib, pinning: rdmaproto.Pinning{MaxPinned: new(uint64(budget))}}
		p.Holes = holes
		if r := p.run(t); r.far.PeakTargets > budget || r.written < r.data*9/10 {
			t.Error("the budget is passed, or not used")
		}
	}
}

// The device has fewer regions left than it says, as when other programs hold some.
func TestModelADeviceThatRunsOutOfRoomIsStillWritten(t *testing.T) {
	for _, profile := range nic.Profiles {
		t.Run(profile.Name, func(t *testing.T) {
			p := firstPass{Settings: linkOf(profile, 25, 0), size: 2 * gib}
			p.RegionsTaken = profile.Regions - 80
			if r := p.run(t); r.block.Placement != rdmaproto.Pinned || r.written < r.data*3/4 {
				t.Error("the rest of the block is not written")
			}
		})
	}
}

func TestModelALargeBlockIsRegisteredWhole(t *testing.T) {
	r := firstPass{Settings: linkOf(nic.CXGB4, 100, 0), size: 9 * gib, pinning: rdmaproto.Pinning{Registration: placement.Whole}}.run(t)
	if r.written < r.data {
		t.Error("the block is not written")
	}
}

func TestModelOnDemandPagingNeverStalls(t *testing.T) {
	ends := func(offset uint64) bool { return offset < 64*mib || offset >= tib }
	r := firstPass{Settings: withHoles(linkOf(nic.MLX5, 100, 0)), size: tib + 64*mib, onDisk: true, holds: ends, rewritten: 8 * mib}.run(t)
	if r.far.Stalled > 0 || r.written < r.data {
		t.Error("writes stall, or the block is not written")
	}
}

// A lane that waits must go on sending heartbeats. Without them the peer hears only the credits
// that come back every 4 s, so a pause that any other lane outlasts would break this one.
func TestModelALaneThatWaitsForAKeyIsHeard(t *testing.T) {
	const pause, registration = 2 * time.Second, 10 * time.Second
	for from := time.Second; from+pause < registration; from += time.Second {
		p := firstPass{Settings: linkOf(nic.MLX5, 100, 0), size: 64 * gib, lanes: 1, channels: 1, holds: func(offset uint64) bool { return offset < 64*mib },
			pinning: rdmaproto.Pinning{Registration: placement.Chunk, ChunkSize: 64 * gib}}
		began := sync.OnceValue(time.Now)
		p.Paused = func() time.Duration {
			if at := time.Since(began()); at >= from {
				return from + pause - at
			}
			return 0
		}
		r := p.run(t)
		if r.waited < registration {
			t.Fatalf("the lane has waited for only %v", r.waited)
		}
		if r.reconnects > 0 {
			t.Errorf("with a pause from %v on, the link is taken for broken", from)
		}
	}
}
