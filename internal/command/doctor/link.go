package doctor

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Link is what was measured on the way to a peer. The JSON names are a promise to users.
// Rates are in bytes a second.
type Link struct {
	Kernel      string   `json:"kernel"`
	Cores       int      `json:"cores"`
	Devices     []Device `json:"devices,omitempty"`
	Transport   string   `json:"transport"`
	Encrypted   bool     `json:"encrypted"`
	RoundTripUS int64    `json:"round_trip_us"`
	PortRate    uint64   `json:"port_rate,omitempty"`
	Window      uint64   `json:"window_bytes,omitempty"`
	Rates       []Rate   `json:"rates"`
	// These are one core's, for memory that is allocated and for memory that is not.
	PinResident uint64 `json:"pin_rate_resident,omitempty"`
	PinHoles    uint64 `json:"pin_rate_holes,omitempty"`
}

// Rate is how fast pages cross in one way.
type Rate struct {
	Staged  bool   `json:"staged"`
	Strict  bool   `json:"strict_ordering"`
	OneLane uint64 `json:"one_lane"`
	// AllLanes is on [source.CheckLanes] lanes.
	AllLanes uint64 `json:"all_lanes"`
	// worst is the slowest of the samples on all lanes. The other two are the fastest.
	worst uint64
}

// Each rate is taken several times, since other work on either host only ever lowers one.
const rateSamples, rateTime = 3, 250 * time.Millisecond

// samplingTime ends the samples on a link so slow that each takes seconds, since the peer limits a check's time.
const samplingTime = 5 * time.Second

// reach checks the way to a peer.
func (f *Findings) reach(ctx context.Context, c *config.Config, peer config.Peer) (link source.Link, reached bool) {
	check := "peer " + peer.Name
	client, err := c.Client()
	if err != nil {
		f.fail(check, err, "mend this host's settings first")
		return link, false
	}
	settings := client(peer.Address)
	// A lane whose large packets get lost would otherwise be dialled again and again.
	settings.ResumeTimeout, settings.ResumeTimeoutIsDefault = 0, false
	err = source.WithCheck(ctx, settings, peer.Address, func(c *source.Check) error {
		_, err := c.Rate(1, false, 0)
		link = c.Link
		if err != nil && ctx.Err() == nil {
			return advice.With(fmt.Errorf("small messages cross, and pages do not: %w", err), "%s", session.MTURemedy)
		}
		return err
	})
	if err != nil {
		f.fail(check, err, "run `qrdma-proxy doctor` there, and read its daemon's log")
		return link, false
	}
	if !f.sameName(c, peer, link) {
		return link, false
	}
	f.ok(check, "%s, encrypted: %t, round trip %v", link.Transport, link.Encrypted, link.RoundTrip.Round(10*time.Microsecond))
	if link.Transport != session.RDMA && link.Reason != "" && c.Transport != session.TCP {
		f.add(check, Warn, "RDMA is not used: "+link.Reason, "check the devices of both hosts, and that they reach each other; or set transport: tcp")
	} else if link.Transport == session.RDMA && !link.Encrypted && link.Block.Placement == rdmaproto.Staged {
		f.add(check, Warn, "pages are staged there: "+session.Printable(link.Block.Reason), "raise max-pinned or LimitMEMLOCK there")
	}
	return link, true
}

// sameName checks that a configured peer knows itself by this host's name for it, which is part of its socket's path.
func (f *Findings) sameName(c *config.Config, peer config.Peer, link source.Link) (usable bool) {
	i := slices.IndexFunc(c.Peers, func(p config.Peer) bool { return strings.EqualFold(p.Name, peer.Name) })
	if i < 0 || slices.ContainsFunc(append(link.Aliases, link.Host), func(name string) bool { return strings.EqualFold(name, peer.Name) }) {
		return true
	}
	result := Fail
	if c.Redirect { // that needs no socket
		result = Warn
	}
	f.add("peer "+peer.Name, result, fmt.Sprintf("it calls itself %q, so its QEMU cannot listen on %s", link.Host, c.SocketPath(c.Peers[i].Name)),
		"use one name for it: in peers here, and as name or in peers there")
	return c.Redirect
}

// Peer proves and measures the way to a peer, and says what would limit a migration. It returns
// nil if it has not come as far as the rates.
func (f *Findings) Peer(ctx context.Context, c *config.Config, peer config.Peer) *Link {
	found, reached := f.reach(ctx, c, peer)
	if !reached {
		return nil
	}
	f.takesGuests(ctx, c, peer, Warn)
	client, _ := c.Client() // it has worked just now
	settings := client(peer.Address)
	if !f.conformance(ctx, settings, peer.Address) {
		return nil
	}
	var system unix.Utsname
	_ = unix.Uname(&system)
	link := &Link{
		Kernel: unix.ByteSliceToString(system.Release[:]), Cores: runtime.GOMAXPROCS(0), Transport: found.Transport, Encrypted: found.Encrypted,
		RoundTripUS: found.RoundTrip.Microseconds(), PortRate: found.PortRate, Window: found.Window,
	}
	if err := link.measure(ctx, settings, peer.Address, found); err != nil {
		f.add("rates", Fail, err, reportIt)
		return nil
	}
	for _, r := range link.Rates {
		f.ok("rate", "%s: %s on one lane, %s on %d", link.describe(r), perSecond(r.OneLane), perSecond(r.AllLanes), source.CheckLanes)
	}
	if found.Transport == session.RDMA {
		link.Devices, _ = listDevices(c) // Host has reported that
	}
	if found.Transport == session.RDMA && !found.Encrypted { // an encrypted migration pins no guest memory
		f.pinning(c, link)
	}
	f.advise(c, link)
	return link
}

const reportIt = "set transport: tcp until that is explained, and report it with the output of --json"

func (f *Findings) conformance(ctx context.Context, settings session.Config, address string) (passed bool) {
	passed = true
	for _, trial := range source.Trials {
		switch err := trial.Run(ctx, settings, address); {
		case err == nil:
			f.ok("conformance", "%s", trial.Name)
		case !errors.Is(err, errors.ErrUnsupported):
			f.add("conformance", Fail, fmt.Sprintf("not shown: %s: %v", trial.Name, err), reportIt)
			passed = false
		}
	}
	return passed
}

// measure takes each rate in a session of its own, so that none inherits another's windows.
func (link *Link) measure(ctx context.Context, settings session.Config, address string, found source.Link) error {
	ways := []Rate{{}}
	if found.Transport == session.RDMA {
		ways = []Rate{{Staged: true}, {Staged: true, Strict: true}}
		if found.Block.Placement != rdmaproto.Staged {
			ways = append([]Rate{{}, {Strict: true}}, ways...)
		}
	}
	for _, r := range ways {
		settings.StrictOrdering = r.Strict
		one, err := sample(ctx, settings, address, 1, r.Staged)
		if err != nil {
			return err
		}
		all, err := sample(ctx, settings, address, source.CheckLanes, r.Staged)
		if err != nil {
			return err
		}
		r.OneLane, r.AllLanes, r.worst = slices.Max(one), slices.Max(all), slices.Min(all)
		link.Rates = append(link.Rates, r)
	}
	return nil
}

func sample(ctx context.Context, settings session.Config, address string, lanes int, staged bool) (rates []uint64, err error) {
	err = source.WithCheck(ctx, settings, address, func(c *source.Check) error {
		for began := time.Now(); len(rates) < rateSamples && time.Since(began) < samplingTime; {
			rate, err := c.Rate(lanes, staged, rateTime)
			if err != nil {
				return err
			}
			rates = append(rates, rate)
		}
		return nil
	})
	return rates, err
}

func (link *Link) describe(r Rate) string {
	if link.Transport != session.RDMA {
		return "pages"
	}
	return map[bool]string{false: "WRITEs", true: "staged pages"}[r.Staged] + map[bool]string{false: ", relaxed ordering", true: ", strict ordering"}[r.Strict]
}

func perSecond(bytes uint64) string { return humanize.SIWithDigits(float64(bytes)*8, 1, "bit/s") }

// pinning registers shared memory twice: the first time allocates it.
func (f *Findings) pinning(c *config.Config, link *Link) {
	size := min(64<<20, c.RDMA.Pinnable()/2) &^ 4095
	mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	for _, rate := range []*uint64{&link.PinHoles, &link.PinResident} {
		var took time.Duration
		if err == nil {
			_ = unix.Madvise(mem, unix.MADV_DONTNEED) // a guest's pages are not mapped here either
			took, err = c.RDMA.TimePinning(mem)
		}
		if err == nil {
			*rate = uint64(float64(size) / took.Seconds())
		}
	}
	_ = unix.Munmap(mem)
	if err != nil {
		f.add("pinning", Warn, err, "run `ulimit -l unlimited` first")
		return
	}
	f.ok("pinning", "a core pins %s of preallocated memory, and %s of other", perSecond(link.PinResident), perSecond(link.PinHoles))
}
