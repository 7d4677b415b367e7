// Package daemon is the proxy as a service: one for each host, which is source and
// destination of any number of its platform's migrations.
package daemon

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// Daemon is a running service.
type Daemon struct {
	log      *slog.Logger
	version  string
	keeper   *keeper.Keeper
	settings atomic.Pointer[settings]
	platform platform.Platform
	registry registry
	budget   placement.Budget
	dir      *socketDir
	cordon   cordon
	timings  timings

	// reloadFailed means that the settings in force are not those of the file.
	reloadFailed atomic.Bool
	// surveys has a token for each under way.
	surveys chan struct{}

	transfers transfers
	peers     peers
	// redirect is nil until the settings first turn it on.
	redirect   atomic.Pointer[redirect.Redirect]
	redirected intake.Port // it has no listener of its own

	// migrations ends to abort them, and serving to close the listeners.
	migrations context.Context
	abort      context.CancelCauseFunc
	serving    context.Context
	stop       context.CancelFunc
	workers    sync.WaitGroup

	sockets map[string]*peerSocket // by peer; used by Start, Reload and Close only
}

// Start opens all sockets, or none.
func Start(c *config.Config, version string, k *keeper.Keeper, log *slog.Logger) (*Daemon, error) {
	s, err := newSettings(c, lane.NewShared(c.MaxBandwidth))
	if err != nil {
		return nil, err
	}
	d := &Daemon{log: log, version: version, keeper: k, sockets: map[string]*peerSocket{}, timings: newTimings()}
	d.cordon, d.surveys = cordon(stateFile(c, "cordon")), make(chan struct{}, maxSurveys)
	d.redirected.Keeper, d.redirected.Narrow = k, rulesOf(c).Narrow
	d.migrations, d.abort = context.WithCancelCause(context.Background())
	d.serving, d.stop = context.WithCancel(context.Background())
	d.settings.Store(s)
	d.platform = platform.New(platform.Options{Log: log, Go: d.workers.Go, Settings: func() platform.Settings {
		now := d.settings.Load()
		return platform.Settings{Config: now.Config, OwnNames: now.OwnNames}
	}})
	if d.dir, err = openSocketDir(c.SocketDir); err != nil {
		return nil, err
	}
	if err := d.listen(s); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Daemon) listen(s *settings) error {
	d.keepHistory(stateFile(s.Config, "history.json"))
	if err := d.openSockets(s); err != nil {
		return err
	}
	control, err := d.dir.listen(controlSocket, owner{-1, -1}, controlMode)
	if err != nil {
		return err
	}
	d.serve(control, d.serveStatus)
	admin, err := d.dir.listen(adminSocket, owner{-1, -1}, adminMode)
	if err != nil {
		return err
	}
	d.serve(admin, d.serveAdmin)
	if s.MetricsListen != "" {
		metrics, err := config.Listen("metrics-listen", s.MetricsListen)
		if err != nil {
			return err
		}
		d.serve(metrics, d.serveMetrics)
	}
	peers, err := config.Listen("listen", s.Listen)
	if err != nil {
		return err
	}
	server := &session.Server{Config: func() session.Config { return d.settings.Load().server }, Admit: d.admit, Answer: d.answer, Log: d.log}
	d.serve(peers, func(listener net.Listener) { server.Serve(d.migrations, listener) })
	if err := d.configureRedirect(s); err != nil {
		return err
	}
	d.followPeers(s)
	d.workers.Go(func() { d.platform.Watch(d.serving, func() { d.refresh(false) }) })
	d.log.Info("listening", "address", peers.Addr(), "name", s.Name, "platform", s.Platform, "peers", len(d.sockets), "socket-dir", s.SocketDir, "redirect", s.Redirect, "cordoned", d.cordon.isSet())
	return nil
}

func (d *Daemon) serve(listener net.Listener, serve func(net.Listener)) {
	d.workers.Go(func() { serve(listener) })
	d.workers.Go(func() {
		<-d.serving.Done()
		_ = listener.Close()
	})
}

// acceptAll handles each connection in a goroutine of its own, until the listener is closed.
func (d *Daemon) acceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			_ = notify.Sleep(d.serving, 100*time.Millisecond) // descriptors may come free
			continue
		}
		d.workers.Go(func() { handle(conn) })
	}
}

// Reload applies the settings that load gives to the migrations to come, and the cap to all.
// After an error, the old ones still hold.
func (d *Daemon) Reload(load func() (*config.Config, error)) error {
	c, err := load()
	if err == nil {
		err = d.reload(c)
	}
	d.reloadFailed.Store(err != nil)
	if err == nil {
		d.log.Info("reloaded", "peers", len(d.sockets))
	}
	return err
}

func (d *Daemon) reload(c *config.Config) error {
	old := d.settings.Load()
	if c.File == "" && old.File != "" { // the defaults would drop allowed-peers and require-encryption
		return config.Errorf("%s is gone", old.File)
	}
	if c.Platform != old.Platform { // other settings follow from it
		return config.Errorf("the platform changes from %s to %s only at a restart", old.Platform, c.Platform)
	}
	if c.Listen != old.Listen || c.SocketDir != old.SocketDir || c.MetricsListen != old.MetricsListen || c.StateDir != old.StateDir || c.LibvirtRunDir != old.LibvirtRunDir {
		d.log.Warn("listen, socket-dir, state-dir, libvirt-run-dir and metrics-listen change only at a restart")
		c.Listen, c.SocketDir, c.MetricsListen, c.StateDir = old.Listen, old.SocketDir, old.MetricsListen, old.StateDir
		c.LibvirtRunDir = old.LibvirtRunDir
	}
	s, err := newSettings(c, old.server.Shared)
	if err != nil {
		return err
	}
	if err := d.adopt(s); err != nil {
		_ = d.adopt(old) // it has worked before, and the first error is the one to tell
		return err
	}
	return nil
}

func (d *Daemon) adopt(s *settings) error {
	if err := d.openSockets(s); err != nil {
		return err
	}
	d.settings.Store(s)
	s.server.Shared.SetCap(s.MaxBandwidth)
	d.registry.state.Update(func() {}) // a higher max-migrations ends a wait
	d.closeSockets(s.Others)
	d.peers.stopFollowing()
	defer d.followPeers(s)
	return d.configureRedirect(s)
}

// Drain refuses new migrations, and returns when the live ones have ended or ctx has.
// One whose disks are being copied counts as live.
func (d *Daemon) Drain(ctx context.Context) {
	d.log.Info("draining", "migrations", d.registry.drain())
	_ = d.registry.awaitIdle(ctx)
}

// Close aborts the live migrations, and releases everything.
func (d *Daemon) Close() {
	d.registry.drain()
	d.abort(errors.New("the daemon is stopping"))
	_ = d.registry.awaitIdle(context.Background()) // until then, lanes may need the port
	d.peers.stopFollowing()
	d.closeRedirect()
	d.redirected.Wait()
	d.stop()
	d.closeSockets(nil)
	d.workers.Wait()
	d.dir.close()
}
