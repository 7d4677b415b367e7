package tunnel

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAReplyThatHasBeenReadHoldsNoOtherBack(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	defer listener.Close()
	client, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	check(t, err)
	defer client.Close()
	server, err := listener.AcceptTCP()
	check(t, err)
	defer server.Close()
	raw, err := server.SyscallConn()
	check(t, err)

	// Linux begins to delay its acknowledgements once requests and replies have taken turns.
	qemu, message := end{conn: client}, make([]byte, 1)
	for turn := range 100 {
		for _, step := range []func([]byte) (int, error){client.Write, server.Read, server.Write, qemu.Read} {
			_, err := step(message)
			check(t, err)
		}
		var info *unix.TCPInfo
		check(t, raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }))
		if check(t, err); info.Unacked > 0 {
			t.Fatalf("reply %d is not acknowledged", turn)
		}
	}
}
