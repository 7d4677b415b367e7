// Package migrate has libvirt move domains through the daemon: one, or all of a host's.
package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const pollInterval = 200 * time.Millisecond

var errNotConverging = errors.New("the guest dirties memory faster than that is sent")

// CheckOptions refuses those that contradict each other.
func CheckOptions(c *config.Config) error {
	switch {
	case c.CopyStorageAll && c.CopyStorageInc:
		return config.Errorf("give either --copy-storage-all or --copy-storage-inc")
	case c.TimeoutPostcopy && c.Timeout == 0:
		return config.Errorf("--timeout-postcopy needs --timeout")
	}
	return nil
}

// Move is one try to migrate a domain.
type Move struct {
	config  config.Config
	libvirt virt.Host
	domain  string
	peer    config.Peer
	log     *slog.Logger
	// stopsIfStuck aborts a migration that is not converging.
	stopsIfStuck bool
	// atOnce is how many migrations share this host's cores.
	atOnce int

	own    *report.Tracker // stands in until the daemon has a report
	latest atomic.Pointer[report.Report]
}

// NewMove returns a move that begins now, with the options in c.
func NewMove(c *config.Config, domain string, peer config.Peer, log *slog.Logger) *Move {
	m := &Move{config: *c, libvirt: c.Libvirt(), domain: domain, peer: peer, atOnce: 1, log: log.With("domain", domain)}
	m.own = report.NewTracker("", report.Source, peer.Name, domain)
	m.latest.Store(new(m.own.Report()))
	return m
}

// Report returns how the move stands. Any goroutine may call it.
func (m *Move) Report() report.Report { return *m.latest.Load() }

// Refuse ends a move that has not been run.
func (m *Move) Refuse(cause error) {
	m.own.End(cause)
	m.latest.Store(new(m.own.Report()))
}

// Run returns when libvirt has ended the job, which the end of ctx aborts.
func (m *Move) Run(ctx context.Context) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	watching, stop := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() { m.watch(watching, abort) })
	migration, err := m.describe(ctx)
	if err == nil {
		err = m.libvirt.Migrate(ctx, migration)
	}
	stop()
	watcher.Wait()

	m.own.End(err)
	final := m.lastWord()
	switch {
	case err == nil && (final.ID == "" || final.Status == report.Bypassed):
		m.log.Warn("the daemon has not carried this migration, so it has crossed in the clear", "cause", cmp.Or(final.Error, "see the daemon's log"))
	case err == nil:
	case ctx.Err() != nil && !errors.Is(err, virt.ErrUnsettled):
		err = fmt.Errorf("aborted: %w", context.Cause(ctx))
	case final.Error != "" && final.Error != err.Error():
		err = fmt.Errorf("%w; the daemon says: %s", err, final.Error)
	}
	if errors.Is(err, virt.ErrUnsettled) {
		err = handover.Verdict{Cause: err, Advice: "run `virsh domstate --reason` on both hosts, and resume the domain here only if the peer does not have it"}
	}
	final.SetResult(err) // libvirt has the last word
	m.latest.Store(&final)
	return err
}

// lastWord returns the daemon's report once that has ended, which is a moment after libvirt's job.
// A job that has failed before any connection has none.
func (m *Move) lastWord() report.Report {
	const untilBegun, untilEnded = time.Second, 5 * time.Second
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		r, waited := m.look(), time.Since(began)
		if r.ID == "" && waited > untilBegun || r.ID != "" && r.Status != report.Running || waited > untilEnded {
			return r
		}
	}
}

// channelsFor gives each of some migrations its share of half the cores. Where that is a single
// one, multifd only costs: the daemon spreads one channel over several connections too, and the
// migration thread of QEMU 7.2 spins while it waits for a multifd channel.
func channelsFor(migrations int) int {
	return max(1, min(runtime.NumCPU()/2/migrations, host.DefaultChannels()))
}

func (m *Move) describe(ctx context.Context) (virt.Migration, error) {
	c := &m.config
	d := virt.Migration{
		Domain: m.domain, Destination: cmp.Or(c.DestinationURI, m.peer.LibvirtURI, uri("qemu+ssh", m.peer.Host(), "/system")),
		Channels: cmp.Or(c.Channels, channelsFor(m.atOnce)), Bandwidth: c.Bandwidth, Downtime: c.Downtime,
		AutoConverge: c.AutoConverge, Postcopy: c.Postcopy || c.TimeoutPostcopy, Persistent: c.Persistent, UndefineSource: c.UndefineSource,
		CopyStorageAll: c.CopyStorageAll, CopyStorageInc: c.CopyStorageInc, Unsafe: c.Unsafe,
	}
	if d.Postcopy { // most QEMUs do not have both postcopy and multifd
		d.Channels = cmp.Or(c.Channels, 1)
	}
	// The redirect keeps to the network that the peer's libvirt has been given, and a confined QEMU needs no rule for it.
	if status, _ := daemon.ReadStatus(ctx, c.SocketDir); len(status.Redirect) > 0 {
		answer, err := ask(ctx, c, m.peer)
		d.URI = uri("tcp", cmp.Or(answer.MigrationHost, m.peer.Host()), "")
		return d, err
	}
	d.URI = uri("unix", "", daemon.SocketPath(c, m.peer.Name))
	if c.CopyStorageAll || c.CopyStorageInc {
		d.DisksURI = uri("unix", "", daemon.DisksPath(c, m.peer.Name))
	}
	return d, nil
}

func ask(ctx context.Context, c *config.Config, peer config.Peer) (rdmaproto.Answer, error) {
	client, err := c.Client()
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	return daemon.AskPeer(ctx, client(peer.Address), peer)
}

func uri(scheme, host, path string) string {
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	return (&url.URL{Scheme: scheme, Host: host, Path: path}).String()
}

// look returns the daemon's report of this migration, or the move's own if there is none.
func (m *Move) look() report.Report {
	own := m.own.Report()
	status, _ := daemon.ReadStatus(context.Background(), m.config.SocketDir)
	for _, r := range status.Migrations {
		if r.Role == own.Role && r.Guest == own.Guest && r.Started.After(own.Started) {
			return r
		}
	}
	return own
}

// watch keeps the report up to date, and steps in as the options say. The timeout stands still while
// the migration waits its turn, since to suspend the guest would not shorten that wait.
func (m *Move) watch(ctx context.Context, abort context.CancelCauseFunc) {
	c, began, steppedIn := &m.config, time.Now(), false
	for looked := began; notify.Sleep(ctx, pollInterval) == nil; looked = time.Now() {
		r := m.look()
		if r.Waiting {
			began = began.Add(time.Since(looked))
		}
		if r.ID == "" && (c.CopyStorageAll || c.CopyStorageInc) { // libvirt copies the disks first
			if job, err := m.libvirt.Job(ctx, m.domain); err == nil && job.DiskRemaining > 0 {
				r.RemainingBytes = &job.DiskRemaining
			}
		}
		m.latest.Store(&r)
		// A step that fails, as it does before the job has begun, is tried again.
		switch late := c.Timeout > 0 && time.Since(began) > c.Timeout; {
		case steppedIn || r.Waiting:
		case late && c.TimeoutPostcopy:
			steppedIn = r.ID != "" && m.step(ctx, m.libvirt.StartPostcopy, "the timeout has passed, so the migration switches to postcopy")
		case r.NotConverging && c.Postcopy && !c.TimeoutPostcopy:
			steppedIn = m.step(ctx, m.libvirt.StartPostcopy, "the migration is not converging, so it switches to postcopy")
		case late:
			// Suspended before its job has begun, a domain would stay so.
			job, _ := m.libvirt.Job(ctx, m.domain)
			steppedIn = job.Active && m.step(ctx, m.libvirt.Suspend, "the timeout has passed, so the guest is suspended until it has arrived")
		case r.NotConverging && m.stopsIfStuck:
			abort(errNotConverging)
		}
	}
}

func (m *Move) step(ctx context.Context, do func(context.Context, string) error, news string) (done bool) {
	if do(ctx, m.domain) != nil {
		return false
	}
	m.log.Warn(news)
	return true
}
