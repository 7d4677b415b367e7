package simulation

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

const (
	resumeTimeout = 30 * time.Second
	// hangTime is virtual, and far above any wait that a proxy may make.
	hangTime = 3 * time.Minute
)

// world is two QEMUs, two proxies and the link between them.
type world struct {
	scenario
	t      *testing.T
	stream *qemusim.Stream
	ram    *guestRAM
	loader *qemusim.Loader
	link   *link
	hosts  *hosts
	logs   logBuffer

	// A test may set these in prepare.
	sourceConfig, destConfig session.Config
	play                     func(context.Context, func() (qemusim.Conn, error)) ([]byte, error)
	meddle                   func(channel int, data []byte) []byte // sees each write of the source QEMU
	atRAMEnd                 func()
	toQEMU                   func(net.Conn) net.Conn // wraps each connection to the destination QEMU
	asSource                 func() error            // replaces the source proxy

	// The results. Each has one writer, and is read when all have ended.
	source, dest     proxy
	played, loaded   error
	dials            int // to the destination QEMU
	replies          []byte
	memoryAtRAMEnd   error
	heldAtSwitch     error
	ramUsed, started bool

	loadEnded chan struct{}
	stop      map[kind]context.CancelFunc
	strikes   sync.WaitGroup
	mu        sync.Mutex // guards the fields below
	reached   map[milestone]bool
	waiting   []fault
	struck    []kind
}

type proxy struct {
	*report.Tracker
	err error
}

// simulate runs a scenario to its end, and has judge look at the result. A
// goroutine that is left over fails the test, as synctest sees to.
func simulate(t *testing.T, s scenario, prepare, judge func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{scenario: s, stream: qemusim.Generate(s.Guest),
			loadEnded: make(chan struct{}), stop: map[kind]context.CancelFunc{}, reached: map[milestone]bool{}, waiting: slices.Clone(s.Faults)}
		w.t, w.link, w.play = t, newLink(s, w.carried, func() { w.reach(pooling) }), w.stream.Play
		w.ram = newRAM(w)
		w.hosts = newHosts(w)
		w.stream.Reached = w.hosts.sourceReaches
		w.loader = &qemusim.Loader{Config: s.Guest, Memory: w.ram.blocks, Loaded: w.ram.loaded, RAMEnded: w.ramEnded,
			Switching: w.switching, Postcopy: w.hosts.destinationEntersPostcopy}
		w.loader.Started = func() {
			w.started = true
			w.hosts.destinationLoads()
			w.reach(started)
		}
		w.destConfig = session.Config{Transport: cmp.Or(s.Transport, session.Auto), ResumeTimeout: resumeTimeout, RDMA: watchedFabric{w.link.provider, w.link}, Dial: w.link.dial}
		if s.Encrypt != "" {
			w.destConfig.TLS = testTLS()
		}
		w.sourceConfig = w.destConfig
		w.sourceConfig.RequireEncryption, w.destConfig.RequireEncryption = s.Encrypt == "source", s.Encrypt == "destination"
		w.destConfig.Pinning, w.sourceConfig.Verify = s.pinning(), s.Verify
		w.sourceConfig.Compress, w.sourceConfig.DeltaMemory, w.sourceConfig.Shared = s.Compress, s.DeltaMemory, unmetered(s.Cap)
		w.sourceConfig.PoolSize, w.destConfig.Shared = s.PoolSize, unmetered(0)
		if prepare != nil {
			prepare(w)
		}
		w.run()
		if judge(w); t.Failed() {
			t.Logf("%+v\nsource proxy: %v\ndestination proxy: %v\nsource QEMU: %v\ndestination QEMU: %v\n%s",
				s, w.source.err, w.dest.err, w.played, w.loaded, w.logs.text)
		}
	})
}

// unmetered keeps the real CPUs' time out of a simulation.
func unmetered(maxBandwidth uint64) *lane.Shared {
	shared := lane.NewShared(maxBandwidth)
	shared.Load = nil
	return shared
}

func (w *world) run() {
	var parties sync.WaitGroup
	party := func(stoppedBy kind) context.Context {
		ctx, cancel := context.WithCancel(w.t.Context())
		w.stop[stoppedBy] = cancel
		return ctx
	}
	sourceProxy, destProxy := party(stopSource), party(stopDestination)
	sourceQEMU, destQEMU := party(cancelMigration), party(killDestination)
	intake, incoming := newListener(), newListener()
	w.source.Tracker = report.NewTracker("sim", report.Source, "", "")
	w.dest.Tracker = report.NewTracker("sim", report.Destination, "", "")

	destHost := w.hosts.incoming(w.dialer(incoming))

	parties.Go(func() {
		if w.played = w.hosts.awaitStart(); w.played == nil {
			w.played = w.runSourceQEMU(sourceQEMU, intake)
			w.hosts.sourceEnds(w.played)
		}
	})
	parties.Go(func() {
		if w.asSource != nil {
			_ = intake.Close()
			w.source.err = w.asSource()
		} else {
			options := source.Options{Session: w.sourceConfig, Peer: "peer:1", Tracker: w.source.Tracker, Log: w.log("source")}
			options.Host, options.Port = w.hosts.outgoing(), w.port(intake)
			w.source.err = source.FromPort(sourceProxy, options, 0)
		}
		w.hosts.sourceProxyEnds()
		if !w.hasReached(opened) {
			time.Sleep(2 * resumeTimeout)
			w.stop[stopDestination]() // it may still be waiting for a source
		}
	})
	parties.Go(func() {
		receiver := dest.Receiver{Session: w.destConfig, Host: destHost, Probe: w.probe,
			Tracker: w.dest.Tracker, Log: w.log("destination")}
		w.dest.err = receiver.Run(destProxy, w.link.port)
		_ = incoming.Close()
	})
	parties.Go(func() {
		defer context.AfterFunc(destQEMU, func() { _ = incoming.Close() })()
		defer close(w.loadEnded)
		w.loaded = w.loader.Load(destQEMU, func() (qemusim.Conn, error) { return incoming.Accept() })
		w.hosts.destinationEnds(w.loaded)
	})

	watchdog := time.AfterFunc(hangTime, func() {
		w.t.Errorf("the migration hangs:\n%s", goroutines())
		for _, stop := range w.stop {
			stop()
		}
	})
	parties.Wait()
	watchdog.Stop()
	w.strikes.Wait()
	w.hosts.close()
}

func (w *world) runSourceQEMU(ctx context.Context, intake *listener) (err error) {
	channel := -1
	w.replies, err = w.play(ctx, func() (qemusim.Conn, error) {
		channel++
		conn, err := intake.dial(w.local(1, channel, 1), w.local(1, channel, 2))
		if err != nil {
			return nil, err
		}
		return &sourceChannel{end: conn, world: w, index: channel}, nil
	})
	return err
}

// sourceChannel is a channel of the source QEMU.
type sourceChannel struct {
	*end
	world *world
	index int
	begun bool
}

func (c *sourceChannel) Write(p []byte) (int, error) {
	data := p
	if c.world.meddle != nil {
		data = c.world.meddle(c.index, bytes.Clone(p))
	}
	if !c.begun && c.index == 0 && c.world.SetUp > 0 {
		const magic = 4
		_, _ = c.end.Write(data[:magic]) // the next write tells of a failure
		time.Sleep(c.world.SetUp)
		data = data[magic:]
	}
	c.begun = true
	_, err := c.end.Write(data)
	return len(p), err
}

func (w *world) port(l *listener) *intake.Port {
	return &intake.Port{Listener: l, Dial: func(context.Context) (net.Conn, error) { return l.dial(w.local(8), w.local(9)) }}
}

func (w *world) dialer(incoming *listener) func(context.Context) (net.Conn, error) {
	return func(context.Context) (net.Conn, error) {
		w.reach(opened)
		w.dials++
		conn, err := incoming.dial(w.local(2, w.dials, 1), w.local(2, w.dials, 2))
		if err != nil || w.toQEMU == nil {
			return conn, err
		}
		return w.toQEMU(conn), nil
	}
}

func (w *world) probe(ctx context.Context, request ram.Request) ([]ram.Found, error) {
	defer w.reach(probed)
	return w.ram.probe(ctx, request)
}

// awaitLoad tells how QEMU has fared, as only a test can.
func (w *world) awaitLoad(ctx context.Context) error {
	select {
	case <-w.loadEnded:
		return w.loaded
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// switching is where QEMU begins to punch out pages for postcopy. A page that is pinned would
// stay, and one that the proxy has mapped could come back.
func (w *world) switching() {
	if media, regions := w.ram.access.open.Load(), w.link.regions.Load(); media+regions > 0 {
		w.heldAtSwitch = fmt.Errorf("the proxy still has %d blocks open and %d regions registered", media, regions)
	}
	w.reach(switching)
}

// ramEnded is where devices, and then the guest, begin to use the memory.
func (w *world) ramEnded() {
	if w.atRAMEnd != nil {
		w.atRAMEnd()
	}
	w.memoryAtRAMEnd, w.ramUsed = w.stream.CheckMemory(w.ram.blocks), true
	w.ram.use()
	w.reach(ramEnded)
}
