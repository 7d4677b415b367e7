package qmp_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

type object = map[string]any

// script answers a command in place of the model. It runs with the QEMU locked.
type script func(q *fakeQEMU, arguments object) (any, error)

var errExit = errors.New("exit without an answer")

// fakeQEMU is a monitor on a socket, with a small model of a QEMU behind it.
type fakeQEMU struct {
	socket   string
	listener net.Listener

	mu           sync.Mutex // guards the fields below
	conn         net.Conn
	state        string
	migration    object
	capabilities map[string]bool
	parameters   object
	scripts      map[string]script
	actions      []string // the commands so far, but for queries
}

func startQEMU(state string) *fakeQEMU {
	dir, err := os.MkdirTemp("", "qmp")
	if err != nil {
		panic(err)
	}
	q := &fakeQEMU{
		socket: filepath.Join(dir, "sock"), state: state, migration: object{}, scripts: map[string]script{}, capabilities: map[string]bool{},
		parameters: object{
			"max-bandwidth": float64(128 << 20), "multifd-channels": 2.0, "multifd-compression": "none", "downtime-limit": 300.0,
			"zero-page-detection": "multifd", "tls-creds": "", "tls-hostname": "",
		},
	}
	for _, name := range []string{"events", "multifd", "xbzrle", "return-path", "postcopy-ram", "late-block-activate", "auto-converge", "zero-copy-send"} {
		q.capabilities[name] = false
	}
	if q.listener, err = net.Listen("unix", q.socket); err != nil {
		panic(err)
	}
	go q.serve()
	return q
}

func (q *fakeQEMU) exit() {
	_, _ = q.listener.Close(), os.RemoveAll(filepath.Dir(q.socket))
	q.with(func() {
		if q.conn != nil {
			_ = q.conn.Close()
		}
	})
}

func (q *fakeQEMU) with(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
}

func (q *fakeQEMU) on(command string, s script) { q.with(func() { q.scripts[command] = s }) }

func (q *fakeQEMU) send(message object) { _ = json.NewEncoder(q.conn).Encode(message) }

func (q *fakeQEMU) emit(event string, at time.Time) {
	q.send(object{"event": event, "timestamp": object{"seconds": at.Unix(), "microseconds": at.Nanosecond() / 1000}})
}

// become sets the run state and the migration's status, and tells of it.
func (q *fakeQEMU) become(state, status string) {
	q.state, q.migration["status"] = state, status
	q.emit("MIGRATION", time.Now())
}

// serve takes one client at a time, as QEMU does.
func (q *fakeQEMU) serve() {
	for {
		conn, err := q.listener.Accept()
		if err != nil {
			return
		}
		q.with(func() {
			q.conn = conn
			q.send(object{"QMP": object{"version": object{}, "capabilities": []string{}}})
		})
		for decoder := json.NewDecoder(conn); ; {
			var command struct {
				Execute   string
				Arguments object
			}
			if decoder.Decode(&command) != nil {
				break
			}
			q.with(func() { q.answer(command.Execute, command.Arguments) })
		}
		_ = conn.Close()
	}
}

func (q *fakeQEMU) answer(command string, arguments object) {
	if slices.Contains([]string{"stop", "cont", "migrate", "migrate-incoming", "migrate_cancel", "block-export-add"}, command) {
		q.actions = append(q.actions, command)
	}
	var result any
	var err error
	if s := q.scripts[command]; s != nil {
		result, err = s(q, arguments)
	} else {
		result, err = q.model(command, arguments)
	}
	switch {
	case errors.Is(err, errExit):
		_ = q.conn.Close()
	case err != nil:
		q.send(object{"error": object{"class": "GenericError", "desc": err.Error()}})
	default:
		q.send(object{"return": result})
	}
}

func (q *fakeQEMU) model(command string, arguments object) (any, error) {
	switch command {
	case "query-yank":
		return []object{{"type": "chardev", "id": "monitor"}}, nil
	case "query-status":
		return object{"status": q.state}, nil
	case "query-migrate":
		return q.migration, nil
	case "query-migrate-parameters":
		return q.parameters, nil
	case "query-migrate-capabilities":
		var list []object
		for name, state := range q.capabilities {
			list = append(list, object{"capability": name, "state": state})
		}
		return list, nil
	case "migrate-set-capabilities":
		return object{}, q.setCapabilities(arguments["capabilities"].([]any))
	case "migrate-set-parameters":
		for name := range arguments {
			if _, known := q.parameters[name]; !known {
				return nil, fmt.Errorf("parameter %q is unexpected", name)
			}
		}
		maps.Copy(q.parameters, arguments)
	case "migrate":
		q.become(q.state, "active")
	case "migrate_cancel":
		q.become(q.state, "cancelled")
	case "migrate-incoming":
		q.migration["socket-address"] = []any{arguments["uri"]}
	case "stop":
		if q.state == "running" {
			q.state = "paused"
		}
	case "cont":
		q.state = "running"
	case "query-named-block-nodes":
		return []object{{"node-name": "disk"}}, nil
	case "block-export-add":
		return nil, errors.New("NBD server not running")
	case "qmp_capabilities":
	default:
		return nil, fmt.Errorf("the command %s has not been found", command)
	}
	return object{}, nil
}

func (q *fakeQEMU) setCapabilities(list []any) error {
	next := maps.Clone(q.capabilities)
	for _, entry := range list {
		name := entry.(object)["capability"].(string)
		if _, known := next[name]; !known {
			return fmt.Errorf("no capability %q", name)
		}
		next[name] = entry.(object)["state"].(bool)
	}
	switch {
	case q.migration["status"] == "active" || q.migration["status"] == "cancelling":
		return errors.New("there's a migration process in progress")
	case next["multifd"] && next["xbzrle"]:
		return errors.New("multifd is not compatible with xbzrle")
	}
	q.capabilities = next
	return nil
}

// settings returns the capabilities and the parameters in one map.
func (q *fakeQEMU) settings() (all object) {
	q.with(func() {
		all = maps.Clone(q.parameters)
		for name, state := range q.capabilities {
			all[name] = state
		}
	})
	return all
}

// set is the user's own change of settings.
func (q *fakeQEMU) set(settings object) {
	q.with(func() {
		for name, value := range settings {
			if state, isCapability := value.(bool); isCapability {
				q.capabilities[name] = state
			} else {
				q.parameters[name] = value
			}
		}
	})
}
