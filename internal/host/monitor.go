package host

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/qmp"
)

// Monitored is a QEMU that the proxy controls by QMP.
type Monitored struct {
	Monitor *qmp.Monitor
	// PID is 0 if the process cannot be seen.
	PID proc.PID
	// Path is where the migration's socket is to be, in a folder of its own.
	Path string
	// Shared means that QEMU can use that path too. If not, it is given a descriptor,
	// and that is good for just one channel.
	Shared bool
	Log    *slog.Logger
}

// DialMonitor connects to a QMP socket.
func DialMonitor(ctx context.Context, socket string, log *slog.Logger) (m Monitored, err error) {
	m = Monitored{PID: proc.UnixListener(socket), Log: log}
	if m.Monitor, err = qmp.Dial(ctx, socket); err != nil {
		return m, err
	}
	const name = "sock"
	dir, err := m.PID.PrivateDir(name)
	if err != nil {
		m.Monitor.Close()
		return m, err
	}
	m.Path = filepath.Join(dir, name)
	if m.Shared = m.reaches(ctx, m.Path); !m.Shared {
		log.Warn("QEMU cannot reach the proxy's folder, so the migration has one channel; for more, set TMPDIR to a folder that both see, with a short path", "folder", dir)
	}
	return m, nil
}

// reaches has QEMU bind a socket at path, and looks whether that shows here.
func (m Monitored) reaches(ctx context.Context, path string) bool {
	type object = map[string]any
	id := filepath.Base(filepath.Dir(path))
	address := object{"type": "unix", "data": object{"path": path}}
	backend := object{"type": "socket", "data": object{"addr": address, "server": true, "wait": false}}
	if m.Monitor.Execute(ctx, "chardev-add", object{"id": id, "backend": backend}, nil) != nil {
		return false
	}
	err := os.Remove(path)
	_ = m.Monitor.Execute(context.WithoutCancel(ctx), "chardev-remove", object{"id": id}, nil) // the next command tells of a failure
	return err == nil
}

// give hands QEMU a connection, and returns its URI.
func (m Monitored) give(ctx context.Context, conn net.Conn) (uri string, err error) {
	const name = "qrdma"
	defer conn.Close()
	file, err := conn.(*net.UnixConn).File()
	if err == nil {
		defer file.Close()
		err = m.Monitor.Give(ctx, name, file)
	}
	if err != nil {
		return "", fmt.Errorf("give QEMU a connection: %w", err)
	}
	return "fd:" + name, nil
}

// Close disconnects, and removes the folder.
func (m Monitored) Close() {
	m.Monitor.Close()
	_ = os.RemoveAll(filepath.Dir(m.Path))
}
