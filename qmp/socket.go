package qmp

import (
	"bytes"
	"encoding/json"
	"errors"
	"net"
	"os"
	"reflect"

	goqemu "github.com/digitalocean/go-qemu/qmp"
	"golang.org/x/sys/unix"
)

// socket is the connection as go-qemu sees it: one without events. go-qemu returns a
// reply in its read buffer, and reads on. With no events, the next thing to read is the
// reply to the next command, so nothing can overwrite a reply that is still in use.
type socket struct {
	net.Conn
	messages *json.Decoder
	event    func(goqemu.Event)
	ended    func()
	unread   bytes.Buffer
	// file, if set, goes with the next command. It belongs to whoever has the monitor's turn.
	file *os.File
}

// client returns a go-qemu monitor on s. go-qemu can only make one by dialling an
// address itself, so the connection is put into its field.
func (s *socket) client() *goqemu.SocketMonitor {
	client := new(goqemu.SocketMonitor)
	for name, value := range map[string]any{"c": s, "listeners": new(int32)} {
		field := reflect.ValueOf(client).Elem().FieldByName(name)
		reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem().Set(reflect.ValueOf(value))
	}
	return client
}

func (s *socket) Read(p []byte) (int, error) {
	for s.unread.Len() == 0 {
		var message json.RawMessage
		if err := s.messages.Decode(&message); err != nil {
			s.ended()
			return 0, ErrClosed
		}
		var event goqemu.Event
		if json.Unmarshal(message, &event) == nil && event.Event != "" {
			s.event(event)
			continue
		}
		_ = json.Compact(&s.unread, message) // go-qemu reads lines, which -qmp-pretty would break
		s.unread.WriteByte('\n')
	}
	return s.unread.Read(p)
}

func (s *socket) Write(p []byte) (n int, err error) {
	local, isLocal := s.Conn.(*net.UnixConn)
	switch {
	case s.file == nil:
		n, err = s.Conn.Write(p)
	case isLocal:
		n, _, err = local.WriteMsgUnix(p, unix.UnixRights(int(s.file.Fd())), nil)
	default:
		return 0, errors.New("only a unix socket can carry a descriptor")
	}
	if err != nil {
		return n, ErrClosed
	}
	return n, nil
}
