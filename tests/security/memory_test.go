package security

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func greetingOf(length int, body string) []byte {
	return append(binary.BigEndian.AppendUint32([]byte(rdmaproto.Magic), uint32(length)), body...)
}

func staysSmall(t *testing.T, proxy *lab.Process) {
	t.Helper()
	if peak := proxy.Memory("VmHWM"); peak > 96*lab.MiB {
		t.Errorf("the proxy has taken %d MiB", peak/lab.MiB)
	}
}

func TestUnfinishedGreetingsTakeLittleMemoryAndKeepNoPeerOut(t *testing.T) {
	t.Parallel()
	receiver, address := startReceiver(t)
	unfinished := greetingOf(rdmaproto.MaxGreeting, strings.Repeat(" ", rdmaproto.MaxGreeting-1))
	var conns []net.Conn
	for range session.MaxHandshakes {
		conn := dial(t, address)
		_, _ = conn.Write(unfinished) // the proxy may hang up first
		conns = append(conns, conn)
	}
	for _, conn := range conns[:len(conns)/2] {
		awaitHangUp(t, conn)
	}
	staysSmall(t, receiver)

	for _, conn := range conns {
		_ = conn.Close()
	}
	receiver.AwaitLog("large greetings are pending")
	lab.Eventually(t, "all of them to end", func() bool { return strings.Count(receiver.Log(), "handshake failed") == len(conns) })
	large := rdmaproto.Hello{Check: true, Host: strings.Repeat("h", rdmaproto.MaxGreeting-1000)}
	if refusal := answer(t, address, nil, large).Refusal; refusal != "" {
		t.Errorf("a greeting within the limit is refused: %s", refusal)
	}
}

func TestNoGreetingMakesALongLogLine(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("9", 200_000)
	for name, body := range map[string]string{
		"an address": `{"min_version":3,"max_version":3,"listener":"` + long + `"}`,
		"a number":   `{"min_version":` + long + `}`,
	} {
		t.Run(name, func(t *testing.T) {
			receiver, address := startReceiver(t)
			_, err := dial(t, address).Write(greetingOf(len(body), body))
			lab.Check(t, err)
			if line := receiver.AwaitLog(`(handshake failed.*)\n`); len(line) > 1000 {
				t.Errorf("the line has %d bytes", len(line))
			}
		})
	}
}

func TestStrangersOnTheMetricsPortTakeLittleAndKeepNoScrapeOut(t *testing.T) {
	t.Parallel()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	address := free.Addr().String()
	lab.Check(t, free.Close())
	dir := lab.TempDir(t, "")
	lab.Check(t, os.Chmod(dir, 0o755))
	daemon := lab.Start(t, lab.Binary, "serve", "--config", os.DevNull, "--insecure", "--listen", "127.0.0.1:0",
		"--socket-dir", dir, "--libvirt-socket", dir+"/none", "--metrics-listen", address)
	daemon.AwaitLog("listening")

	const strangers = 300
	unfinished := "GET /metrics HTTP/1.1\r\nX: " + strings.Repeat("x", 900<<10)
	for range strangers {
		_, _ = io.WriteString(dial(t, address), unfinished) // the daemon may hang up first
	}
	for range strangers {
		dial(t, address)
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: lab.Patience}
	response, err := client.Get("http://" + address + "/metrics")
	lab.Check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	lab.Check(t, err)
	lab.Contains(t, string(text), "qrdma_pinned_bytes")

	staysSmall(t, daemon)
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", daemon.PID()))
	lab.Check(t, err)
	if len(open) > strangers/2 {
		t.Errorf("the daemon has %d descriptors", len(open))
	}
}
