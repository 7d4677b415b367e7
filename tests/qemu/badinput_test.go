package qemu_test

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func sendBytes(t *testing.T, peer string, input io.Reader) *lab.Process {
	command := lab.Proxies{}.Command("send", "--from", "stdio", "--peer", peer)
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = input
	return lab.StartCmd(t, cmd)
}

func TestAStreamThatIsNotQEMUsIsRefusedOnBothSides(t *testing.T) {
	t.Parallel()
	to := lab.Guest{}.Await(t)
	for _, input := range []string{"GET / HTTP/1.1\r\n\r\n", "QE", ""} {
		receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
		sendBytes(t, address, strings.NewReader(input)).Expect(1, "not a QEMU migration stream", `"status":"failed"`)
		receiver.Expect(1, "not a QEMU migration stream")
	}
	if to.State() != "inmigrate" {
		t.Error("the destination has stopped waiting")
	}
}

func TestACutStreamFailsOnBothSides(t *testing.T) {
	t.Parallel()
	from := lab.Guest{}.Boot(t)
	from.Do("migrate", lab.Args{"uri": "exec:cat >" + from.Path("stream")})
	from.AwaitMigration("completed")
	var whole []byte
	lab.Eventually(t, "the whole stream", func() bool {
		whole, _ = os.ReadFile(from.Path("stream"))
		return strings.HasSuffix(string(whole), "]}")
	})
	endOfDevices := strings.LastIndex(string(whole), `"page_size"`) - 16
	for _, length := range []int{20, 100, 8 * MiB, endOfDevices} {
		to := lab.Guest{}.Start(t, "-incoming", "defer")
		receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
		sendBytes(t, address, strings.NewReader(string(whole[:length]))).Expect(1, "ended early")
		if receiver.Expect(1); to.State() == "running" {
			t.Errorf("the destination runs after %d bytes", length)
		}
	}
}

func TestAPeerThatIsNoProxyLeavesTheGuestRunning(t *testing.T) {
	t.Parallel()
	web := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(web.Close)
	listen := func(serve func(net.Conn)) net.Listener {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		lab.Check(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			if conn, err := listener.Accept(); err == nil {
				serve(conn)
				_, _ = io.Copy(io.Discard, conn)
			}
		}()
		return listener
	}
	dead := listen(nil)
	lab.Check(t, dead.Close())
	for _, c := range []struct{ name, address, message string }{
		{"a dead one", dead.Addr().String(), "start qrdma-proxy receive or serve there"},
		{"a web server", web.Listener.Addr().String(), "qrdma-proxy"},
		{"an ssh server", listen(func(c net.Conn) { _, _ = c.Write([]byte("SSH-2.0-x\r\n")) }).Addr().String(), `not a qrdma-proxy: it began with "SSH-"`},
		{"a silent one", listen(func(net.Conn) {}).Addr().String(), "no answer within"},
	} {
		run(t, c.name, func(t *testing.T) {
			from := lab.Guest{}.Boot(t)
			sender := lab.Proxies{}.StartSender(t, c.address, "--qmp", from.QMP)
			if sender.Expect(1, c.message); sender.Report().Status != report.Failed {
				t.Errorf("report: %s", sender.Output())
			}
			from.AwaitRunning()
		})
	}
}

func TestADeadPeerFailsAMigrationThatSomebodyElseStarted(t *testing.T) {
	t.Parallel()
	from := lab.Guest{}.Boot(t)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", "unix:"+from.Path("nothing"))
	receiver.Kill()
	sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
	from.Do("migrate", lab.Args{"uri": uri})
	sender.Expect(1, "start qrdma-proxy receive or serve there")
	from.AwaitMigration("failed")
	from.AwaitRunning()
}

func TestAReceiverOutlastsStrangers(t *testing.T) {
	t.Parallel()
	from, to := lab.Guest{}.Boot(t), lab.Guest{}.Await(t)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
	if response, err := http.Get("http://" + address); err == nil {
		t.Fatal(response.Status, response.Body.Close())
	}
	receiver.AwaitLog("handshake failed")
	lab.Proxies{Send: []string{"--transport", "rdma"}}.StartSender(t, address, "--qmp", from.QMP).Expect(1, "transport rdma is required")
	lab.Completed(t, lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP), receiver)
}

func TestGuestsOfDifferentSizesAreNamed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, backend := range []string{"", "memory-backend-ram"} {
			g.Backend = backend
			larger := g
			larger.Size = 96 * MiB
			from := g.Boot(t)
			before := settingsOf(t, from)
			for _, managed := range []bool{true, false} {
				to := larger.Await(t)
				target := []string{"--qmp", to.QMP}
				if !managed {
					target = []string{"--to", listen(t, to, "unix")}
				}
				receiver, address := lab.Proxies{}.StartReceiver(t, target...)
				sizes := []string{`block "ram"`, "64 MiB (67117056 bytes) at the source", "96 MiB (100663296 bytes) at the destination"}
				lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP).Expect(1, sizes...)
				receiver.Expect(1, sizes...)
				if from.AwaitRunning(); !reflect.DeepEqual(before, settingsOf(t, from)) {
					t.Error("the source's settings were not put back")
				}
			}
		}
	})
}

func TestADestinationThatIsNotWaitingIsLeftAlone(t *testing.T) {
	t.Parallel()
	from, other := lab.Guest{}.Boot(t), lab.Guest{}.Boot(t)
	lab.Start(t, lab.Proxies{}.Command("receive", "--listen", "127.0.0.1:0", "--qmp", other.QMP)...).Expect(1, "not waiting for a migration", "-incoming defer")

	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", "unix:"+other.Path("nothing"))
	lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP).Expect(1, "not waiting for a migration")
	receiver.Expect(1, "not waiting for a migration")
	from.AwaitRunning()
	other.AwaitRunning()
}

func TestADestinationThatRefusesTheDevicesLeavesTheGuestRunning(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		with := g
		with.Args = []string{"-device", "virtio-rng-pci"}
		from := with.Boot(t)
		sender, receiver := lab.Proxies{}.Start(t, from, g.Await(t))
		sender.Expect(1, "the destination QEMU")
		receiver.Expect(1, "the destination QEMU")
		from.AwaitRunning()

		// Without a hold there is no return path, so the source has completed by then.
		receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, g.Start(t, "-incoming", "defer"), "unix"))
		lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP).Expect(1, "the destination QEMU")
		receiver.Expect(1)
		from.AwaitRunning()
	})
}
