package proc

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// SetUnixSendBuffer sets the buffer of p's end of a unix connection, whose near end is fd.
// Only the sender's buffer counts there.
func (p PID) SetUnixSendBuffer(fd, size int) error {
	socket, err := unixPeer(fd)
	if err != nil {
		return err
	}
	return p.SetSendBuffer(socket, size)
}

// SetSendBuffer sets the buffer of one of p's sockets.
func (p PID) SetSendBuffer(s Socket, size int) error {
	return p.WithSocket(s, func(socket int) error {
		if unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
			_ = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
		}
		if has, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF); has < size {
			return fmt.Errorf("net.core.wmem_max allows only %d bytes", has)
		}
		return nil
	})
}
