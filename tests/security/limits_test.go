package security

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func awaitHangUp(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the proxy keeps the connection open")
	}
}

func TestAHandshakeThatDragsOnIsCutOff(t *testing.T) {
	t.Parallel()
	own := newAuthority(t).host("host")
	receiver, address := startReceiver(t, with(own)...)
	silent, dripping := dial(t, address), dial(t, address)
	go func() { // a TLS record of 16 KiB, a byte at a time
		for _, err := dripping.Write([]byte{0x16, 3, 1, 0x40, 0}); err == nil; _, err = dripping.Write([]byte{0}) {
			time.Sleep(100 * time.Millisecond)
		}
	}()
	awaitHangUp(t, silent)
	awaitHangUp(t, dripping)
	receiver.AwaitLog(`(?s)no greeting within 8s.*no greeting within 8s`)
	openSession(t, address, showing(t, own))
}

func TestIdleConnectionsNeitherPileUpNorKeepAPeerOut(t *testing.T) {
	t.Parallel()
	own := newAuthority(t).host("host")
	receiver, address := startReceiver(t, with(own)...)
	peer := showing(t, own)
	live := openSession(t, address, peer)
	for range 3 * session.MaxHandshakes / 2 {
		dial(t, address)
	}
	// Connections are accepted in order, so these come after all the idle ones.
	openSession(t, address, peer)
	if refusal := answer(t, address, peer, rdmaproto.Hello{Join: token(live, 1, 1)}).Refusal; refusal != "" {
		t.Errorf("a live session's lane is refused: %s", refusal)
	}
	// The limit must have ended them, and not the clock.
	lab.Eventually(t, "the oldest connections to be dropped", func() bool {
		return strings.Count(receiver.Log(), fmt.Sprint("more than ", session.MaxHandshakes, " handshakes")) >= session.MaxHandshakes/2
	})
	const others = 32
	lab.Eventually(t, "their descriptors to be closed", func() bool {
		open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", receiver.PID()))
		return err == nil && len(open) <= session.MaxHandshakes+others
	})
}

func TestAGreetingHasALimit(t *testing.T) {
	t.Parallel()
	receiver, address := startReceiver(t)
	conn := dial(t, address)
	_, err := conn.Write(binary.BigEndian.AppendUint32([]byte(rdmaproto.Magic), rdmaproto.MaxGreeting+1))
	lab.Check(t, err)
	awaitHangUp(t, conn)
	receiver.AwaitLog("exceeds the limit")
	openSession(t, address, nil)
}

func TestLinkChecksHaveALimit(t *testing.T) {
	t.Parallel()
	_, address := startReceiver(t)
	for range session.MaxChecks {
		openSession(t, address, nil)
	}
	lab.Contains(t, answer(t, address, nil, rdmaproto.Hello{Check: true}).Refusal, "checks of the link at once")
	if refusal := answer(t, address, nil, rdmaproto.Hello{}).Refusal; refusal != "" {
		t.Errorf("checks keep a migration out: %s", refusal)
	}
}

func TestAPeersTextCannotForgeTheLog(t *testing.T) {
	t.Parallel()
	receiver, address := startReceiver(t)
	const forged = "x\nlevel=INFO msg=forged\x1b[2J"
	answer(t, address, nil, rdmaproto.Hello{ID: forged, Host: forged + strings.Repeat("y", 10000)})
	receiver.AwaitLog("session opened")
	if log := receiver.Log(); strings.Contains(log, "\nlevel=INFO msg=forged") || strings.Contains(log, "\x1b") || len(log) > 5000 {
		t.Errorf("the log is %q", log)
	}
}
