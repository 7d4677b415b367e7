package proc

import (
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyTheFarEndsSendBufferIsSet(t *testing.T) {
	var ends []int // two connections
	for range 2 {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		ends = append(ends, pair[:]...)
	}
	const small, large = 8 << 10, 64 << 10 // the kernel doubles what it is given
	for _, fd := range ends {
		defer unix.Close(fd)
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, small)
	}
	if err := PID(os.Getpid()).SetUnixSendBuffer(ends[0], large); err != nil {
		t.Fatal(err)
	}
	for i, want := range []int{small, large, small, small} {
		if got, _ := unix.GetsockoptInt(ends[i], unix.SOL_SOCKET, unix.SO_SNDBUF); got != 2*want {
			t.Errorf("socket %d has a buffer of %d bytes, not %d", i, got, 2*want)
		}
	}
	if err := PID(os.Getppid()).SetUnixSendBuffer(ends[0], large); err == nil {
		t.Error("a process that does not hold the socket was taken for its peer")
	}
}

func TestTheFarEndOfALocalTCPConnectionIsFound(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	far, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	defer far.Close()
	near, err := listener.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	defer near.Close()
	const size = 50 << 10
	if err := PID(os.Getpid()).SetSendBuffer(FarEndOf(near), size); err != nil {
		t.Fatal(err)
	}
	raw, _ := far.SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		if got, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF); got != 2*size {
			t.Errorf("the far end has a buffer of %d bytes, not %d", got, 2*size)
		}
	})
}
