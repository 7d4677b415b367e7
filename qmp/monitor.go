package qmp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	goqemu "github.com/digitalocean/go-qemu/qmp"
)

const (
	connectTimeout = 5 * time.Second
	commandTimeout = 20 * time.Second
	pollInterval   = 250 * time.Millisecond

	postcopyDevice = "postcopy-device"
)

var (
	// ErrClosed means that QEMU has closed the monitor, as it does when it exits.
	ErrClosed = errors.New("QEMU has exited or closed its monitor")

	errBusy = errors.New("QEMU did not answer")
)

// Monitor is a connection to a QMP socket. Any goroutine may use it.
type Monitor struct {
	socket  *socket
	client  *goqemu.SocketMonitor
	turn    chan struct{} // holds a token while a command is out
	changed chan struct{} // holds a token after an event
	closed  chan struct{}

	patience time.Duration // with each command

	mu        sync.Mutex // guards the fields below
	stoppedAt time.Time  // zero if the guest has not been stopped since it last resumed
	stops     int
}

// Dial connects to a QMP unix socket.
func Dial(ctx context.Context, path string) (*Monitor, error) {
	conn, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(context.WithoutCancel(ctx), "unix", path)
	if err != nil {
		return nil, fmt.Errorf("connect to QMP: %w; start QEMU with -qmp unix:PATH,server=on,wait=off", err)
	}
	return Open(ctx, conn)
}

// Open speaks QMP on a new connection, which it takes over.
func Open(ctx context.Context, conn net.Conn) (*Monitor, error) {
	m := &Monitor{turn: make(chan struct{}, 1), changed: make(chan struct{}, 1), closed: make(chan struct{}), patience: commandTimeout}
	m.socket = &socket{Conn: conn, messages: json.NewDecoder(conn), event: m.noteEvent, ended: sync.OnceFunc(func() { close(m.closed) })}
	m.client = m.socket.client()
	ctx, cancel := context.WithTimeoutCause(ctx, connectTimeout,
		errors.New("no greeting; a QMP socket serves one client at a time, so give QEMU a second -qmp"))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := m.client.Connect()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		m.Close()
		return nil, fmt.Errorf("connect to QMP at %s: %w", conn.RemoteAddr(), err)
	}
	return m, nil
}

func (m *Monitor) noteEvent(event goqemu.Event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch event.Event {
	case "STOP":
		m.stoppedAt = time.Unix(event.Timestamp.Seconds, event.Timestamp.Microseconds*1000)
		m.stops++
	case "RESUME":
		m.stoppedAt = time.Time{}
	}
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

func (m *Monitor) stopCount() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stops
}

// Close disconnects.
func (m *Monitor) Close() { _ = m.client.Disconnect() }

// Execute runs a command, and decodes what it returns into result unless that is
// nil. If ctx ends first, or QEMU takes too long, the command may still run, and
// the monitor stays usable.
func (m *Monitor) Execute(ctx context.Context, command string, arguments, result any) error {
	return m.execute(ctx, command, arguments, result, nil)
}

// Give hands QEMU a descriptor, which the URI "fd:" and the name then stands for.
func (m *Monitor) Give(ctx context.Context, name string, file *os.File) error {
	return m.execute(ctx, "getfd", map[string]string{"fdname": name}, nil, file)
}

func (m *Monitor) execute(caller context.Context, command string, arguments, result any, file *os.File) error {
	ctx, cancel := context.WithTimeoutCause(caller, m.patience, fmt.Errorf("%w within %v", errBusy, m.patience))
	defer cancel()
	reply, err := m.exchange(ctx, goqemu.Command{Execute: command, Args: arguments}, file)
	if err == nil && result != nil {
		err = json.Unmarshal(reply, &struct{ Return any }{result})
	}
	if err == nil || errors.Is(err, context.Cause(caller)) { // the command is not to blame for that
		return err
	}
	return fmt.Errorf("QMP %s: %w", command, err)
}

func (m *Monitor) exchange(ctx context.Context, command goqemu.Command, file *os.File) ([]byte, error) {
	request, err := json.Marshal(command)
	if err != nil {
		return nil, err
	}
	select {
	case m.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if ctx.Err() != nil { // select picks either if both are ready
		<-m.turn
		return nil, context.Cause(ctx)
	}
	var reply []byte
	done := make(chan error, 1)
	go func() {
		m.socket.file = file
		raw, err := m.client.Run(request)
		reply = bytes.Clone(raw)
		<-m.turn
		done <- err
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if errors.As(err, new(*json.SyntaxError)) { // go-qemu has decoded the lack of a reply
		return nil, ErrClosed
	}
	return reply, err
}

// watch calls look after each event and at intervals, until it says to stop. QEMU
// does not answer while it waits for a stalled stream, so that is no error here.
func (m *Monitor) watch(ctx context.Context, look func() (done bool, err error)) error {
	for {
		if done, err := look(); done || err != nil && !errors.Is(err, errBusy) {
			return err
		}
		select {
		case <-m.changed:
		case <-time.After(pollInterval):
		case <-m.closed:
			return ErrClosed
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *Monitor) runState(ctx context.Context) (string, error) {
	var status struct{ Status string }
	err := m.Execute(ctx, "query-status", nil, &status)
	return status.Status, err
}

// migrationInfo is the reply to query-migrate.
type migrationInfo struct {
	Status    string
	Error     string `json:"error-desc"`
	Addresses []any  `json:"socket-address"`
	RAM       struct {
		Pass       int    `json:"dirty-sync-count"`
		DirtyPages uint64 `json:"dirty-pages-rate"`
		PageSize   uint64 `json:"page-size"`
		Remaining  uint64
	}
}

func (m *Monitor) migration(ctx context.Context) (info migrationInfo, err error) {
	err = m.Execute(ctx, "query-migrate", nil, &info)
	return info, err
}

// postcopy says whether postcopy has begun for good. In postcopy-device, a failure
// still makes the source resume the guest.
func (i migrationInfo) postcopy() bool {
	return strings.HasPrefix(i.Status, "postcopy-") && i.Status != postcopyDevice
}

func (i migrationInfo) idle() bool {
	return slices.Contains([]string{"", "none", "completed", "failed", "cancelled"}, i.Status)
}

// failure returns why a migration cannot go on, or nil.
func (i migrationInfo) failure() error {
	switch i.Status {
	case "failed", "postcopy-paused":
		return errors.New(strings.TrimSuffix("its migration has failed: "+i.Error, ": "))
	case "cancelling", "cancelled":
		return errors.New("its migration was cancelled")
	}
	return nil
}
