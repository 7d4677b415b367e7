package simulation

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/qmp"
)

// vm is a QEMU's run state, and its monitor. The lock of hosts guards it.
type vm struct {
	state, status string // as query-status and query-migrate have them
	autostart     bool
	hasRun        bool // it has been running at some time
	settings      qmp.Settings
	monitor       *end // nil without QMP
}

func newVM(state string) *vm {
	v := &vm{state: state, settings: qmp.Settings{Capabilities: map[string]bool{}, Parameters: object{"multifd-channels": 2.0, "multifd-compression": "none"}}}
	for name := range strings.FieldsSeq("events compress multifd return-path postcopy-ram postcopy-preempt dirty-bitmaps x-ignore-shared late-block-activate") {
		v.settings.Capabilities[name] = false
	}
	return v
}

func (v *vm) runs() bool { return v.state == "running" }

func (v *vm) send(message object) {
	if v.monitor != nil {
		_ = json.NewEncoder(v.monitor).Encode(message) // the proxy may have gone
	}
}

func (v *vm) emit(event string) {
	v.send(object{"event": event, "timestamp": object{"seconds": time.Now().Unix()}})
}

func (v *vm) setStatus(status string) {
	v.status = status
	v.emit("MIGRATION")
}

// connect returns a monitor that speaks to v through package qmp, as the proxy's does.
func (h *hosts) connect(v *vm) *qmp.Monitor {
	delay := shape{buffer: 1 << 20, delay: func([]byte) time.Duration { return h.Latency / 4 }}
	near, far := newPipe(delay, delay)
	h.update(func() {
		v.monitor = far
		v.send(object{"QMP": object{"version": version}})
	})
	h.running.Go(func() {
		for commands := json.NewDecoder(far); ; {
			var command struct {
				Execute   string
				Arguments object
			}
			if commands.Decode(&command) != nil {
				return
			}
			h.update(func() { v.send(object{"return": h.execute(v, command.Execute, command.Arguments)}) })
		}
	})
	monitor, err := qmp.Open(h.t.Context(), near)
	if err != nil {
		panic(err)
	}
	h.update(func() { h.monitors = append(h.monitors, monitor) })
	return monitor
}

var version = object{"qemu": object{"major": 11, "minor": 1}}

func (h *hosts) execute(v *vm, command string, arguments object) any {
	switch command {
	case "query-version":
		return version
	case "query-status":
		return object{"status": v.state}
	case "query-migrate":
		return object{"status": v.status}
	case "query-yank", "query-memdev":
		return []any{}
	case "qom-get":
		return ""
	case "query-migrate-parameters":
		return v.settings.Parameters
	case "query-migrate-capabilities":
		var list []object
		for name, state := range v.settings.Capabilities {
			list = append(list, object{"capability": name, "state": state})
		}
		return list
	case "migrate-set-capabilities":
		for _, entry := range arguments["capabilities"].([]any) {
			v.settings.Capabilities[entry.(object)["capability"].(string)] = entry.(object)["state"].(bool)
		}
	case "migrate-set-parameters":
		maps.Copy(v.settings.Parameters, arguments)
	case "migrate-incoming":
		h.checkSettings(v)
	case "migrate":
		h.checkSettings(v)
		v.setStatus("active")
	case "migrate_cancel":
		h.stop[cancelMigration]()
	case "stop":
		if v.autostart = false; v.runs() {
			h.setState(v, "paused")
		}
	case "cont":
		h.cont(v)
		if v == h.to {
			h.reach(continued)
		}
	case "qmp_capabilities":
	default:
		panic(fmt.Sprint("the model has no command ", command))
	}
	return object{}
}

// checkSettings holds the proxy to the settings with which the stream was made.
func (h *hosts) checkSettings(v *vm) {
	has, channels := v.settings.Capabilities, int(v.settings.Parameters["multifd-channels"].(float64))
	if !has["multifd"] {
		channels = 0
	}
	// A channel that QEMU has closed before its first byte cannot be told from a port check.
	preempts := h.Guest.Preempt == has["postcopy-preempt"] || h.From == handover.Bare && h.from.status == "failed"
	if channels != h.Guest.Multifd || h.Guest.Postcopy && !has["postcopy-ram"] || !preempts || v == h.from && has["return-path"] != h.Guest.ReturnPath {
		h.t.Errorf("a QEMU migrates with %v", v.settings)
	}
}
