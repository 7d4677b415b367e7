// Package virt is the glue to libvirt: it tells which process is which domain, and starts and follows migrations.
//
// It sends no QMP through libvirt, which would taint the domain.
package virt

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/digitalocean/go-libvirt"
	"github.com/digitalocean/go-libvirt/socket/dialers"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// remoteTimeout leaves time for ssh.
const callTimeout, remoteTimeout = 5 * time.Second, 45 * time.Second

// ErrNoDomain means that libvirt does not know the domain, or does not run it.
var ErrNoDomain = errors.New("no such domain is active")

// ErrSlow means that libvirt may answer another try.
var ErrSlow = errors.New("libvirt did not answer")

var errLogin = errors.New("libvirt asks for a login by SASL")

// Host is the local libvirt, or a [Remote] one. Each call to the local one makes a
// connection of its own, so a restart of libvirt goes unnoticed.
type Host struct {
	// Socket is "" for the usual ones.
	Socket string
	RunDir string

	remote *remote
	inFull bool
}

// client is an open connection.
type client struct {
	*libvirt.Libvirt
	conn net.Conn
}

func (c *client) close() { _ = c.conn.Close() }

// open closes conn if it fails.
func open(ctx context.Context, conn net.Conn, driver libvirt.ConnectURI) (*client, error) {
	c := &client{libvirt.NewWithDialer(dialers.NewAlreadyConnected(conn)), conn}
	defer context.AfterFunc(ctx, c.close)()
	if err := c.ConnectToURI(driver); err != nil {
		c.close()
		if hasCode(err, libvirt.ErrRPC) { // libvirt has no code of its own for a call that comes before the login
			err = errLogin
		}
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return c, nil
}

func (h Host) connect(ctx context.Context) (*client, error) {
	if h.remote != nil {
		return h.remote.connect(ctx)
	}
	return h.connectLocally(ctx)
}

// call runs do on a connection, which the end of ctx breaks: go-libvirt has no timeouts.
func (h Host) call(ctx context.Context, do func(*libvirt.Libvirt) error) error {
	c, err := h.connect(ctx)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, c.close)
	err = do(c.Libvirt)
	if h.remote == nil {
		_ = c.Disconnect()
	}
	if stop() && h.remote != nil {
		h.remote.release(c)
	} else {
		c.close()
	}
	switch {
	case libvirt.IsNotFound(err):
		return ErrNoDomain
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return err
}

func (h Host) ask(ctx context.Context, do func(*libvirt.Libvirt) error) error {
	if h.remote != nil {
		return h.askWithin(ctx, remoteTimeout, do)
	}
	return h.askWithin(ctx, callTimeout, do)
}

func (h Host) askWithin(ctx context.Context, limit time.Duration, do func(*libvirt.Libvirt) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, advice.With(fmt.Errorf("%w within %v", ErrSlow, limit),
		"see whether `virsh list` hangs too, and libvirt's log"))
	defer cancel()
	return h.call(ctx, do)
}

// askDomain is ask about the named domain.
func (h Host) askDomain(ctx context.Context, name string, do func(*libvirt.Libvirt, libvirt.Domain) error) error {
	return h.ask(ctx, func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByName(name)
		if err != nil {
			return err
		}
		return do(l, domain)
	})
}

// Version returns libvirt's version.
func (h Host) Version(ctx context.Context) (version string, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		v, err := l.ConnectGetLibVersion()
		version = fmt.Sprintf("%d.%d.%d", v/1e6, v/1e3%1e3, v%1e3)
		return err
	})
	return version, err
}

// Phase is where a domain stands in a migration.
type Phase uint8

// The phases.
const (
	Settled   Phase = iota // running, or paused for some other reason
	Migrating              // paused: waiting for the guest, or stopped for switchover
	Postcopy               // in postcopy, which may have broken
)

// Domain is an active domain.
type Domain struct {
	Name, UUID string
	PID        proc.PID
	Phase      Phase
	Running    bool
}

// handle names the domain in a call.
func (d Domain) handle() libvirt.Domain {
	uuid, _ := parseUUID(d.UUID)
	return libvirt.Domain{Name: d.Name, UUID: uuid}
}

// LiveXML returns a domain's XML with the ports that its devices have now.
func (h Host) LiveXML(ctx context.Context, d Domain) (xml string, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		xml, err = l.DomainGetXMLDesc(d.handle(), 0)
		return err
	})
	return xml, err
}

// Driver returns the process of libvirt that runs the QEMUs. It makes some of their connections.
func (h Host) Driver() proc.PID { return h.pidOf("driver") }

// Domain looks up an active domain by its UUID.
func (h Host) Domain(ctx context.Context, uuid string) (Domain, error) {
	raw, valid := parseUUID(uuid)
	if !valid {
		return Domain{}, ErrNoDomain
	}
	return h.lookUp(ctx, func(l *libvirt.Libvirt) (libvirt.Domain, error) { return l.DomainLookupByUUID(raw) })
}

// DomainOf looks up the domain that a process runs. It goes by libvirt's pid files, since a
// process can claim any command line, and QEMU's -uuid need not be the domain's.
func (h Host) DomainOf(ctx context.Context, pid proc.PID) (Domain, error) {
	files, _ := os.ReadDir(h.RunDir)
	for _, file := range files {
		if name, isPID := strings.CutSuffix(file.Name(), ".pid"); isPID && pid != 0 && h.pidOf(name) == pid && pid.RunsDomain(name) {
			return h.lookUp(ctx, func(l *libvirt.Libvirt) (libvirt.Domain, error) { return l.DomainLookupByName(name) })
		}
	}
	return Domain{}, ErrNoDomain
}

// pidOf returns 0 on another host.
func (h Host) pidOf(name string) proc.PID {
	if h.remote != nil {
		return 0
	}
	text, _ := os.ReadFile(filepath.Join(h.RunDir, name+".pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return proc.PID(pid)
}

func (h Host) lookUp(ctx context.Context, find func(*libvirt.Libvirt) (libvirt.Domain, error)) (d Domain, err error) {
	if err := h.ask(ctx, func(l *libvirt.Libvirt) error {
		domain, err := find(l)
		if err != nil {
			return err
		}
		state, reason, err := l.DomainGetState(domain, 0)
		d = Domain{Name: domain.Name, UUID: uuidText(domain.UUID), Phase: phaseOf(state, reason), Running: state == int32(libvirt.DomainRunning)}
		if err == nil && state == int32(libvirt.DomainShutoff) {
			return ErrNoDomain
		}
		return err
	}); err != nil {
		return d, err
	}
	if d.PID = h.pidOf(d.Name); !d.PID.RunsDomain(d.Name) {
		return d, fmt.Errorf("the process of domain %q cannot be found through %s; the daemon needs the host's pid namespace, and libvirt-run-dir must be libvirt's", d.Name, h.RunDir)
	}
	return d, nil
}

func parseUUID(text string) (uuid libvirt.UUID, valid bool) {
	raw, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	copy(uuid[:], raw)
	return uuid, err == nil && len(raw) == len(uuid)
}

func uuidText(u libvirt.UUID) string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// AwaitSettled returns a domain once libvirt no longer holds it for a migration, or
// [ErrNoDomain] once its process has gone. It outlasts a restart of libvirt.
func (h Host) AwaitSettled(ctx context.Context, d Domain) (Domain, error) {
	const interval = 50 * time.Millisecond
	for notify.Sleep(ctx, interval) == nil {
		switch now, err := h.Domain(ctx, d.UUID); {
		case errors.Is(err, ErrNoDomain) || err == nil && now.PID != d.PID:
			return d, ErrNoDomain
		case err == nil && now.Phase == Settled:
			return now, nil
		}
	}
	return d, context.Cause(ctx)
}

// DestroyIncoming ends a domain that still waits for its guest in the same process,
// and says whether it has.
func (h Host) DestroyIncoming(ctx context.Context, d Domain) (bool, error) {
	now, err := h.Domain(ctx, d.UUID)
	if err != nil || now.PID != d.PID || now.Phase != Migrating {
		return false, err
	}
	err = h.ask(ctx, func(l *libvirt.Libvirt) error { return h.change(ctx, now.handle(), l.DomainDestroy, "destroy") })
	return err == nil, err
}

func phaseOf(state, reason int32) Phase {
	switch libvirt.DomainState(state) {
	case libvirt.DomainPaused:
		switch libvirt.DomainPausedReason(reason) {
		case libvirt.DomainPausedMigration:
			return Migrating
		case libvirt.DomainPausedPostcopy, libvirt.DomainPausedPostcopyFailed:
			return Postcopy
		}
	case libvirt.DomainRunning:
		if r := libvirt.DomainRunningReason(reason); r == libvirt.DomainRunningPostcopy || r == libvirt.DomainRunningPostcopyFailed {
			return Postcopy
		}
	}
	return Settled
}
