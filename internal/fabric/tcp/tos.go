package tcp

import "golang.org/x/sys/unix"

// Mark gives a socket's packets a type of service. An IPv6 socket may carry IPv4, so both
// options are set, and the one that does not apply is refused.
func Mark(fd int, tos uint8) {
	if tos != 0 {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, int(tos))
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
	}
}
