package security

import (
	"bufio"
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// startUnread starts a proxy whose log is a small pipe, and reads that only up to
// the line with its address.
func startUnread(t *testing.T, environment []string, arguments ...string) (proxy *lab.Process, address string, log io.Reader) {
	reader, writer, err := os.Pipe()
	lab.Check(t, err)
	t.Cleanup(func() { _ = reader.Close() })
	defer writer.Close()
	_, err = unix.FcntlInt(writer.Fd(), unix.F_SETPIPE_SZ, os.Getpagesize())
	lab.Check(t, err)
	cmd := exec.Command("sh", append([]string{"-c", `exec "$@" --insecure --listen 127.0.0.1:0 --log-format json 2>&3 3>&-`, "sh", lab.Binary}, arguments...)...)
	cmd.ExtraFiles, cmd.Env = []*os.File{writer}, append(os.Environ(), environment...)
	proxy = lab.StartCmd(t, cmd)
	lab.Check(t, reader.SetReadDeadline(time.Now().Add(lab.Patience)))
	lines := bufio.NewReader(reader)
	var entry struct{ Address net.TCPAddr }
	for entry.Address.Port == 0 {
		line, err := lines.ReadBytes('\n')
		lab.Check(t, err)
		lab.Check(t, json.Unmarshal(line, &entry))
	}
	return proxy, entry.Address.String(), lines
}

// fillLog makes n lines, each by a handshake that fails.
func fillLog(t *testing.T, address string, n int) {
	for range n {
		conn := dial(t, address)
		_, err := io.WriteString(conn, "junk")
		lab.Check(t, err)
		awaitHangUp(t, conn)
		lab.Check(t, conn.Close())
	}
}

func TestASlowReaderLearnsOfDroppedLinesAndGetsTheLastError(t *testing.T) {
	t.Parallel()
	const lines = 3000
	receiver, address, log := startUnread(t, nil, "receive", "--to", "unix:"+lab.TempDir(t, "")+"/none")
	fillLog(t, address, lines)
	receiver.Signal(syscall.SIGTERM)
	text, err := io.ReadAll(log)
	lab.Check(t, err)
	receiver.Expect(1)

	entries, last, _ := strings.Cut(string(text), "\nqrdma-proxy: ")
	lab.Contains(t, last, "interrupted by a signal")
	dropped := 0
	for line := range strings.Lines(entries) {
		var entry struct{ Lines int }
		lab.Check(t, json.Unmarshal([]byte(line), &entry))
		dropped += entry.Lines
	}
	if printed := strings.Count(entries, "handshake failed"); dropped == 0 || printed+dropped != lines {
		t.Errorf("of %d lines, %d were printed and %d counted as dropped", lines, printed, dropped)
	}
}

func TestTheDaemonServesAndExitsThoughNobodyReadsItsLogOrItsNotices(t *testing.T) {
	t.Parallel()
	dir := lab.TempDir(t, "")
	lab.Check(t, os.Chmod(dir, 0o755))
	manager, err := net.ListenPacket("unixgram", dir+"/notify")
	lab.Check(t, err)
	defer manager.Close()
	// One sender's own buffer may fill before the queue does, so each datagram has a new one.
	for err == nil {
		fd, failed := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		lab.Check(t, failed)
		err = unix.Sendto(fd, []byte{0}, 0, &unix.SockaddrUnix{Name: dir + "/notify"})
		lab.Check(t, unix.Close(fd))
	}

	daemon, address, _ := startUnread(t, []string{"NOTIFY_SOCKET=" + dir + "/notify"},
		"serve", "--config", os.DevNull, "--socket-dir", dir+"/run", "--libvirt-socket", dir+"/none")
	fillLog(t, address, 1000)
	daemon.Signal(syscall.SIGTERM)
	daemon.Expect(0)
}
