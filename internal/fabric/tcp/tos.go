package tcp

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Mark gives a socket's packets a type of service. An IPv6 socket may carry IPv4, so both
// options are set, and the one that does not apply is refused.
func Mark(socket syscall.RawConn, tos uint8) error {
	if tos == 0 {
		return nil
	}
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, int(tos))
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
	})
}
