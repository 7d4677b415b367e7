package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

const (
	controlSocket  = "control.sock"
	controlMode    = 0o660
	controlTimeout = 5 * time.Second

	maxStatusClients = 16
)

// Status is what the control socket writes to each client. The JSON names are a
// promise to users.
type Status struct {
	Name        string `json:"name"`
	Version     string `json:"version"`
	Platform    string `json:"platform"`
	Draining    bool   `json:"draining"`
	Cordoned    bool   `json:"cordoned"`
	StateDir    string `json:"state_dir"`
	PinnedBytes uint64 `json:"pinned_bytes"`
	// LockedMemoryLimit is absent if the daemon has none.
	LockedMemoryLimit *uint64 `json:"locked_memory_limit,omitempty"`
	// Migrations has the live ones, and then the recent ones from the newest.
	Migrations    []report.Report `json:"migrations"`
	MaxMigrations int             `json:"max_migrations"`
	Disks         []Disk          `json:"disks,omitempty"`
	// Redirect is absent if that is off.
	Redirect []PeerStatus `json:"redirect,omitempty"`
	// RedirectTrouble is why no migration can come to the daemon by the redirect.
	RedirectTrouble   string `json:"redirect_trouble,omitempty"`
	RequireEncryption bool   `json:"require_encryption"`
}

func (d *Daemon) status() Status {
	current, recent, _ := d.registry.reports()
	status := Status{
		Name: d.settings.Load().Name, Version: d.version, Platform: d.settings.Load().Platform, Draining: d.registry.isDraining(), PinnedBytes: d.budget.Used(),
		Cordoned: d.cordon.isSet(), StateDir: stateDir(d.settings.Load().Config),
		Migrations:    append(append([]report.Report{}, current...), recent...),
		MaxMigrations: d.settings.Load().MaxMigrations, Disks: d.registry.liveDisks(), Redirect: d.peerStatus(),
		RedirectTrouble: d.peers.ownTrouble(), RequireEncryption: d.settings.Load().RequireEncryption,
	}
	if limit := memlock.Limit(); limit != memlock.Unlimited {
		status.LockedMemoryLimit = &limit
	}
	return status
}

func (d *Daemon) serveStatus(listener net.Listener) {
	defer d.dir.remove(controlSocket)
	clients := make(chan struct{}, maxStatusClients) // each holds a whole status until it has read it
	d.acceptAll(listener, func(conn net.Conn) {
		defer conn.Close()
		clients <- struct{}{}
		defer func() { <-clients }()
		_ = conn.SetDeadline(time.Now().Add(controlTimeout))
		_ = json.NewEncoder(conn).Encode(d.status()) // a client that has gone needs no status
	})
}

// ReadStatus asks the daemon that uses socketDir.
func ReadStatus(ctx context.Context, socketDir string) (status Status, err error) {
	err = callDaemon(ctx, socketDir, controlSocket, controlTimeout, nil, &status)
	return status, err
}

// callDaemon writes a request to one of the daemon's sockets, unless that is nil, and reads the reply.
func callDaemon(ctx context.Context, socketDir, socket string, limit time.Duration, request, reply any) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", filepath.Join(socketDir, socket))
	if errors.Is(err, os.ErrPermission) {
		return advice.With(fmt.Errorf("ask the daemon: %w", err), "run this as root")
	} else if err != nil {
		return advice.With(fmt.Errorf("the daemon does not answer: %w", err), "start it with `systemctl start qrdma-proxy`, or pass its --socket-dir")
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(limit))
	if request != nil {
		err = json.NewEncoder(conn).Encode(request)
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(reply)
	}
	if err != nil {
		return advice.With(fmt.Errorf("read the daemon's reply: %w", err), "see whether its process is stopped, and `journalctl -u qrdma-proxy`")
	}
	return nil
}
