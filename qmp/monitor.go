package qmp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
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
)

var (
	// ErrClosed means that QEMU has closed the monitor, as it does when it exits.
	ErrClosed = errors.New("QEMU has exited or closed its monitor")

	errBusy = errors.New("QEMU did not answer")
)

// Monitor is a connection to a QMP socket. Any goroutine may use it.
type Monitor struct {
	socket  *goqemu.SocketMonitor
	turn    chan struct{} // holds a token while a command is out
	changed chan struct{} // holds a token after an event
	closed  chan struct{}

	patience time.Duration // with each command

	mu        sync.Mutex // guards stoppedAt
	stoppedAt time.Time  // zero if the guest has not been stopped since it last resumed
}

// Dial connects to a QMP unix socket.
func Dial(ctx context.Context, path string) (*Monitor, error) {
	socket, err := goqemu.NewSocketMonitor("unix", path, connectTimeout)
	if err != nil {
		return nil, fmt.Errorf("connect to QMP: %w; start QEMU with -qmp unix:PATH,server=on,wait=off", err)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, connectTimeout,
		errors.New("no greeting; a QMP socket serves one client at a time, so give QEMU a second -qmp"))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = socket.Disconnect() })
	if err = socket.Connect(); !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = socket.Disconnect()
		return nil, fmt.Errorf("connect to QMP at %s: %w", path, err)
	}
	m := &Monitor{socket: socket, turn: make(chan struct{}, 1), changed: make(chan struct{}, 1), closed: make(chan struct{}), patience: commandTimeout}
	events, _ := socket.Events(ctx) // it cannot fail, and ignores ctx
	go m.drain(events)
	return m, nil
}

// drain must never block: go-qemu delivers no reply while an event is unread.
func (m *Monitor) drain(events <-chan goqemu.Event) {
	defer close(m.closed)
	for event := range events {
		m.mu.Lock()
		switch event.Event {
		case "STOP":
			m.stoppedAt = time.Unix(event.Timestamp.Seconds, event.Timestamp.Microseconds*1000)
		case "RESUME":
			m.stoppedAt = time.Time{}
		}
		m.mu.Unlock()
		select {
		case m.changed <- struct{}{}:
		default:
		}
	}
}

// Close disconnects.
func (m *Monitor) Close() {
	_ = m.socket.Disconnect()
	<-m.closed
}

// Execute runs a command, and decodes what it returns into result unless that is
// nil. If ctx ends first, or QEMU takes too long, the command may still run, and
// the monitor stays usable.
func (m *Monitor) Execute(ctx context.Context, command string, arguments, result any) error {
	caller := ctx
	ctx, cancel := context.WithTimeoutCause(ctx, m.patience, fmt.Errorf("%w within %v", errBusy, m.patience))
	defer cancel()
	err := m.execute(ctx, command, arguments, result)
	// go-qemu reads on into the buffer that holds a reply, so an event can
	// overwrite a long one. Only queries have those, and they can be asked again.
	for tries := 0; result != nil && errors.As(err, new(*json.SyntaxError)) && tries < 3; tries++ {
		err = m.execute(ctx, command, arguments, result)
	}
	if err == nil || errors.Is(err, context.Cause(caller)) { // the command is not to blame for that
		return err
	}
	return fmt.Errorf("QMP %s: %w", command, err)
}

func (m *Monitor) execute(ctx context.Context, command string, arguments, result any) error {
	request, err := json.Marshal(goqemu.Command{Execute: command, Args: arguments})
	if err != nil {
		return err
	}
	select {
	case m.turn <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if ctx.Err() != nil { // select picks either if both are ready
		<-m.turn
		return context.Cause(ctx)
	}
	var reply []byte
	done := make(chan error, 1)
	go func() {
		raw, err := m.socket.Run(request)
		reply = bytes.Clone(raw)
		<-m.turn
		done <- err
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	var syntax *json.SyntaxError
	if errors.As(err, new(*net.OpError)) || errors.As(err, &syntax) && syntax.Offset == 0 { // no reply at all
		return ErrClosed
	}
	if err != nil || result == nil {
		return err
	}
	return json.Unmarshal(reply, &struct{ Return any }{result})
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
	}
}

func (m *Monitor) migration(ctx context.Context) (info migrationInfo, err error) {
	err = m.Execute(ctx, "query-migrate", nil, &info)
	return info, err
}

func (i migrationInfo) postcopy() bool { return strings.HasPrefix(i.Status, "postcopy-") }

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
