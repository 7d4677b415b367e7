package simulation

import (
	"context"
	"errors"
	"maps"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// hosts are the two QEMUs' run states, and whoever controls them. The proxies reach them
// through the product's own hosts.
type hosts struct {
	*world
	running sync.WaitGroup

	state      notify.Cond // guards the fields below
	from, to   *vm
	monitors   []*qmp.Monitor
	before     map[*vm]map[string]bool // the capabilities that the user has set
	proxyEnded bool                    // the source's
	bothRan    bool
}

const gone = "gone"

func newHosts(w *world) *hosts {
	g := w.Guest
	h := &hosts{world: w, from: newVM(map[bool]string{false: "running", true: "paused"}[g.Paused]), to: newVM("inmigrate")}
	h.to.autostart = !w.Held && w.To != handover.Libvirt
	// The user sets at the destination too what no stream can tell the proxy.
	setUp := []*vm{h.from}
	if w.From == handover.Bare && (g.Obstacle == qemusim.TLS || w.compresses() || g.Preempt && g.Style != qemusim.QEMU72) {
		setUp = append(setUp, h.to)
	}
	for _, v := range setUp {
		maps.Copy(v.settings.Capabilities, map[string]bool{
			"multifd":          g.Multifd > 0,
			"postcopy-ram":     g.Postcopy,
			"postcopy-preempt": g.Preempt,
			"compress":         g.Obstacle == qemusim.CompressedPages,
			"return-path":      g.ReturnPath && !w.holds(),
		})
		v.settings.Parameters["multifd-channels"] = float64(g.Multifd)
		if g.Obstacle == qemusim.CompressedPackets {
			v.settings.Parameters["multifd-compression"] = "zlib"
		}
	}
	h.before = map[*vm]map[string]bool{h.from: maps.Clone(h.from.settings.Capabilities), h.to: maps.Clone(h.to.settings.Capabilities)}
	return h
}

func (h *hosts) update(change func()) { h.state.Update(change) }

func (h *hosts) close() {
	for _, monitor := range h.monitors {
		monitor.Close()
	}
	h.running.Wait()
}

func (h *hosts) setState(v *vm, state string) {
	was := v.runs()
	v.state = state
	v.hasRun = v.hasRun || v.runs()
	h.bothRan = h.bothRan || h.from.runs() && h.to.hasRun
	if v.runs() != was {
		v.emit(map[bool]string{true: "STOP", false: "RESUME"}[was])
	}
}

func (h *hosts) cont(v *vm) {
	if v.state == "inmigrate" {
		v.autostart = true
	} else if v.state != gone {
		h.setState(v, "running")
	}
}

// awaitStart returns when the source QEMU is to migrate, or with an error if it never is.
func (h *hosts) awaitStart() (err error) {
	if h.From != handover.QMP {
		return nil
	}
	_ = h.state.Wait(context.Background(), func() bool {
		if err = nil; h.from.status == "" {
			err = errors.New("the migration was never started")
		}
		return err == nil || h.proxyEnded
	})
	return err
}

func (h *hosts) sourceProxyEnds() { h.update(func() { h.proxyEnded = true }) }

func (h *hosts) sourceReaches(status qemusim.Status) {
	h.update(func() {
		h.setState(h.from, "finish-migrate")
		h.from.setStatus(string(status))
		if status == qemusim.Entered && h.To == handover.Libvirt && !h.Guest.Paused {
			h.cont(h.to)
		}
	})
	h.reach(stopped)
	if status == qemusim.Entered {
		time.Sleep(time.Second) // postcopy takes its time
	}
}

func (h *hosts) sourceEnds(err error) {
	h.update(func() {
		switch {
		case err == nil:
			h.setState(h.from, "postmigrate")
			h.from.setStatus("completed")
		case h.from.status == string(qemusim.Entered):
			h.from.setStatus("postcopy-paused")
		default:
			h.setState(h.from, map[bool]string{false: "running", true: "paused"}[h.Guest.Paused])
			h.from.setStatus("failed")
		}
	})
	if h.From == handover.Libvirt {
		h.finishAsLibvirt(err)
	}
}

// finishAsLibvirt runs the guest on one host, and ends the other's QEMU.
func (h *hosts) finishAsLibvirt(played error) {
	time.Sleep(time.Second)
	h.update(func() {
		switch {
		case h.from.status == "postcopy-paused":
		case played == nil && h.to.status == "completed":
			if h.setState(h.from, gone); !h.Guest.Paused {
				h.cont(h.to)
			}
		default:
			h.stop[killDestination]()
			if h.setState(h.to, gone); !h.Guest.Paused {
				h.cont(h.from)
			}
		}
	})
}

func (h *hosts) destinationStarts(status string, live bool) {
	h.update(func() {
		if h.to.state == "inmigrate" {
			h.setState(h.to, map[bool]string{false: "paused", true: "running"}[live && h.to.autostart])
		}
		h.to.setStatus(status)
	})
}

func (h *hosts) destinationEntersPostcopy() {
	h.destinationStarts("postcopy-active", true)
	h.reach(packaged)
}

func (h *hosts) destinationLoads() { h.destinationStarts("completed", !h.Guest.Paused) }

func (h *hosts) destinationEnds(err error) {
	h.update(func() {
		switch {
		case err == nil:
		case h.to.status == "postcopy-active":
			h.to.setStatus("postcopy-paused")
		default:
			if h.setState(h.to, gone); h.to.monitor != nil {
				_ = h.to.monitor.Close()
			}
		}
	})
}

func (h *hosts) outgoing() host.Outgoing {
	switch h.From {
	case handover.Libvirt:
		return &host.LibvirtSource{Libvirt: libvirt{h, h.from}}
	case handover.QMP:
		channels := 0 // the user's
		if h.Guest.Multifd == 0 {
			channels = 1
		}
		s, err := host.NewQMPSource(h.t.Context(), h.monitored(h.from), channels)
		if err != nil {
			panic(err)
		}
		return s
	}
	return host.BareSource{}
}

func (h *hosts) monitored(v *vm) host.Monitored {
	return host.Monitored{Monitor: h.connect(v), Shared: true, Log: h.log("host")}
}

func (h *hosts) incoming(dial func(context.Context) (net.Conn, error)) func() host.Incoming {
	bare := host.BareDestination{Known: host.Traits{Held: h.Held}, Connect: dial}
	var in host.Incoming = &observed{bare, h.world}
	switch h.To {
	case handover.Libvirt:
		in = &host.LibvirtDestination{BareDestination: bare, Libvirt: libvirt{h, h.to}, Log: h.log("host"), Go: h.running.Go}
	case handover.QMP:
		d, err := host.NewQMPDestination(h.t.Context(), h.monitored(h.to))
		if err != nil {
			panic(err)
		}
		d.Connect, d.Known.StaysPaused, in = dial, h.Held, d // there is no command line to read
	}
	return func() host.Incoming { return in }
}

// observed is a bare destination whose process is the loader.
type observed struct {
	host.BareDestination
	world *world
}

func (o *observed) Confirm(ctx context.Context, _ *proc.Process, _ uint64) error {
	return o.world.awaitLoad(ctx)
}

// libvirt tells of one host's domain.
type libvirt struct {
	hosts *hosts
	vm    *vm
}

func (l libvirt) Domain(context.Context, string) (d virt.Domain, err error) {
	l.hosts.update(func() { d, err = l.domain() })
	return d, err
}

func (l libvirt) domain() (virt.Domain, error) {
	from := l.hosts.from
	d := virt.Domain{Running: l.vm.runs()}
	switch {
	case l.vm.state == gone:
		return d, virt.ErrNoDomain
	case from.status == "postcopy-active" || from.status == "postcopy-paused":
		d.Phase = virt.Postcopy
	case l.vm == from && strings.Contains(from.state, "migrate"), l.vm != from && from.state != gone:
		d.Phase = virt.Migrating
	}
	return d, nil
}

func (l libvirt) AwaitSettled(ctx context.Context, _ virt.Domain) (d virt.Domain, err error) {
	ended := l.hosts.state.Wait(ctx, func() bool {
		d, err = l.domain()
		return err != nil || d.Phase == virt.Settled
	})
	return d, errors.Join(ended, err)
}

func (libvirt) RaiseDowntime(context.Context, string, time.Duration) (bool, error) {
	return false, errors.ErrUnsupported
}

func (libvirt) DestroyIncoming(context.Context, virt.Domain) (bool, error) { return false, nil }

// check holds the hand-over to the rules, whatever has befallen the migration.
func (h *hosts) check() {
	t, failed := h.t, h.source.err != nil && !handover.IsUnknown(h.source.err)
	// A proxy that cannot ask its QEMU cannot see a cancellation that comes with the last reply.
	unseen := h.From == handover.Bare && h.suffered(cancelMigration) && h.source.err == nil
	switch {
	case h.bothRan && h.holds() && !unseen:
		t.Error("both QEMUs have run the guest")
	case h.From == handover.QMP && h.to.hasRun && h.from.runs():
		t.Error("the source is left running, and the destination has run the guest")
	case h.From == handover.QMP && failed && h.from.runs() == h.Guest.Paused:
		t.Errorf("the guest is said to be the source's, and that is %s", h.from.state)
	case h.From == handover.QMP && failed && !maps.Equal(h.from.settings.Capabilities, h.before[h.from]):
		t.Errorf("the source is left with %v", h.from.settings)
	case h.To == handover.QMP && h.to.hasRun && (h.Held || h.Guest.Paused):
		t.Error("a guest that was to stay paused has run")
	}
	for _, p := range []proxy{h.source, h.dest} {
		if h.from.status == "postcopy-paused" && !h.started && !handover.IsUnknown(p.err) {
			t.Errorf("postcopy has broken, and a proxy ends with: %v", p.err)
		}
	}
}

// checkMoved is for a migration that has completed.
func (h *hosts) checkMoved() {
	// Without QMP, only a stream that can be read to its end tells the run state.
	// In postcopy the devices are not at the end, so there it must be parsed up to them.
	g := h.Guest
	unparsed := g.Obstacle == qemusim.UnknownSection || g.Obstacle == qemusim.UnknownCommand || g.Obstacle == qemusim.UnknownRecord
	hidden := h.From == handover.Bare && (g.Obstacle == qemusim.TLS || g.Obstacle == qemusim.UnknownConfig || g.EntersPostcopy && unparsed)
	want := !h.Guest.Paused && (h.To == handover.Libvirt || !h.Held && (h.To == handover.Bare || !hidden))
	if want && !h.to.runs() {
		h.t.Errorf("the destination is %s", h.to.state)
	}
	if h.To == handover.QMP && !maps.Equal(h.to.settings.Capabilities, h.before[h.to]) {
		h.t.Errorf("the destination is left with %v", h.to.settings)
	}
}

func (libvirt) FollowJob(_ context.Context, _ virt.Domain, report func(virt.Job)) {
	report(virt.Job{DowntimeLimit: 300 * time.Millisecond})
}
