package lab

import (
	"encoding/json"
	"errors"
	"net"
	"sync"
	"time"
)

// Args are a QMP command's arguments.
type Args = map[string]any

// monitor is the tests' own QMP client, so that they do not judge package qmp by itself.
type monitor struct {
	conn    net.Conn
	calling sync.Mutex
	replies chan message

	mu     sync.Mutex // guards events
	events map[string]time.Time
}

type message struct {
	Return    json.RawMessage
	Error     *struct{ Desc string }
	Event     string
	Data      struct{ Status string }
	Timestamp struct{ Seconds, Microseconds int64 }
}

func newMonitor(conn net.Conn) *monitor {
	m := &monitor{conn: conn, replies: make(chan message, 1), events: map[string]time.Time{}}
	go func() {
		defer close(m.replies)
		for decoder := json.NewDecoder(conn); ; {
			var next message
			if decoder.Decode(&next) != nil {
				return
			} else if next.Return != nil || next.Error != nil {
				m.replies <- next
			}
			m.mu.Lock()
			m.events[next.Event+next.Data.Status] = time.Unix(next.Timestamp.Seconds, next.Timestamp.Microseconds*1000)
			m.mu.Unlock()
		}
	}()
	return m
}

func (m *monitor) call(command string, arguments Args, result any) error {
	return m.send("execute", command, arguments, result)
}

func (m *monitor) send(verb, command string, arguments Args, result any) error {
	m.calling.Lock()
	defer m.calling.Unlock()
	request := Args{verb: command}
	if arguments != nil {
		request["arguments"] = arguments
	}
	if err := json.NewEncoder(m.conn).Encode(request); err != nil {
		return err
	}
	select {
	case reply, open := <-m.replies:
		if !open {
			return errors.New(command + ": QEMU has exited")
		} else if reply.Error != nil {
			return errors.New(command + ": " + reply.Error.Desc)
		} else if result == nil {
			return nil
		}
		return json.Unmarshal(reply.Return, result)
	case <-time.After(Patience):
		return errors.New(command + ": QEMU does not answer")
	}
}

// Event returns when QEMU last sent an event, such as "STOP" or "MIGRATIONcompleted".
func (m *monitor) Event(name string) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.events[name]
}

func (m *monitor) forget(event string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.events, event)
}
