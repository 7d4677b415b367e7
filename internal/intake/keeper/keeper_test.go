package keeper

import (
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const proxyPart = "proxy"

func TestMain(m *testing.M) {
	switch {
	case slices.Contains(os.Args, Command):
		if err := Serve(); err != nil {
			log.Fatal(err)
		}
	case slices.Contains(os.Args, proxyPart): // it holds descriptor 3, and waits to be killed
		k := Start(slog.Default())
		k.Hold(os.NewFile(3, "QEMU"))
		fmt.Println(k.process.Process.Pid)
		time.Sleep(time.Minute)
	default:
		m.Run()
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func socketPair(t *testing.T) (qemu net.Conn, proxy *os.File) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	check(t, err)
	near := os.NewFile(uintptr(pair[0]), "QEMU")
	defer near.Close()
	qemu, err = net.FileConn(near)
	check(t, err)
	t.Cleanup(func() { _ = qemu.Close() })
	check(t, qemu.SetDeadline(time.Now().Add(time.Minute)))
	return qemu, os.NewFile(uintptr(pair[1]), "proxy")
}

func awaitExit(t *testing.T, pidfd int) {
	t.Helper()
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 60_000); n == 1 {
			return
		} else if err == nil {
			t.Fatal("the keeper does not exit")
		}
	}
}

func TestAChannelOutlivesItsProxyUntilQEMUClosesIt(t *testing.T) {
	qemu, socket := socketPair(t)
	proxy := exec.Command(os.Args[0], proxyPart)
	proxy.ExtraFiles = []*os.File{socket}
	output, err := proxy.StdoutPipe()
	check(t, err)
	check(t, proxy.Start())
	check(t, socket.Close())
	var pid int
	_, err = fmt.Fscan(output, &pid)
	check(t, err)
	keeper, err := unix.PidfdOpen(pid, 0)
	check(t, err)
	defer unix.Close(keeper)

	check(t, proxy.Process.Kill())
	_ = proxy.Wait()
	for _, signal := range []syscall.Signal{unix.SIGTERM, unix.SIGQUIT} { // as systemd goes on
		check(t, unix.PidfdSendSignal(keeper, signal, nil, 0))
	}
	_, err = qemu.Write(make([]byte, 16<<20)) // more than any socket buffers
	check(t, err)
	check(t, qemu.Close())
	awaitExit(t, keeper)
}

func TestALiveProxyEndsItsChannelsAndLosesNoByte(t *testing.T) {
	k := Start(slog.Default())
	defer k.Close()
	descriptors := func() int {
		all, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", k.process.Process.Pid))
		check(t, err)
		return len(all)
	}
	idle := descriptors()
	check(t, k.process.Process.Kill()) // the next channel brings another
	var info unix.Siginfo
	check(t, unix.Waitid(unix.P_PID, k.process.Process.Pid, &info, unix.WEXITED|unix.WNOWAIT, nil))

	qemu, socket := socketPair(t)
	k.Hold(socket)
	await := func(want int) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); descriptors() != want; time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the keeper has %d descriptors, not %d", descriptors(), want)
			}
		}
	}
	await(idle + 1)
	_, err := qemu.Write([]byte("page"))
	check(t, err)
	_, err = io.ReadFull(socket, make([]byte, 4))
	check(t, err)

	check(t, withFD(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }))
	check(t, socket.Close())
	if _, err := qemu.Write([]byte("page")); err == nil {
		t.Error("QEMU can still write")
	}
	await(idle)
}

func TestALiveKeeperIsNeverReplaced(t *testing.T) {
	for name, trouble := range map[string]func(k *Keeper, socket *os.File, log *strings.Builder){
		"when it is given a closed socket": func(k *Keeper, socket *os.File, _ *strings.Builder) {
			_ = socket.Close()
			k.Hold(socket)
		},
		"when its queue is full": func(k *Keeper, socket *os.File, log *strings.Builder) {
			first := k.process
			_ = first.Process.Signal(unix.SIGSTOP)
			for log.Len() == 0 && k.process == first {
				k.Hold(socket)
			}
			_ = first.Process.Signal(unix.SIGCONT)
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			k := Start(slog.New(slog.NewTextHandler(&log, nil)))
			defer k.Close()
			qemu, held := socketPair(t)
			k.Hold(held)
			check(t, held.Close())

			_, socket := socketPair(t)
			defer socket.Close()
			trouble(k, socket, &log)
			if _, err := qemu.Write([]byte("page")); err != nil {
				t.Errorf("the channel that it held was dropped: %v", err)
			}
			if !strings.Contains(log.String(), "could crash QEMU") {
				t.Errorf("there is no warning: %q", log.String())
			}
		})
	}
}
