package proc

import (
	"encoding/binary"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// SetUnixSendBuffer sets the buffer of p's end of a unix connection, whose near end is fd.
// Only the sender's buffer counts there. It needs the right to trace p.
func (p PID) SetUnixSendBuffer(fd, size int) error {
	inode, err := unixPeerInode(fd)
	if err != nil {
		return err
	}
	return p.setSendBuffer(fmt.Sprint(inode), size)
}

// FarEnd is the other socket of a local TCP connection.
type FarEnd struct{ inode string }

// FarEndOf reads the kernel's whole table of connections, so its result is worth keeping.
func FarEndOf(conn net.Conn) FarEnd {
	near, far := ends(conn)
	return FarEnd{connectedInode(tcpSockets(), far, near)}
}

// SetTCPSendBuffer is [PID.SetUnixSendBuffer] for such a socket.
func (p PID) SetTCPSendBuffer(socket FarEnd, size int) error {
	return p.setSendBuffer(socket.inode, size)
}

func (p PID) setSendBuffer(inode string, size int) error {
	number, holds := p.socket(inode)
	if !holds {
		return fmt.Errorf("process %d does not hold the socket", p)
	}
	process := p.Open()
	defer process.Close()
	socket, err := process.Duplicate(number)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	var stat unix.Stat_t
	if err := unix.Fstat(socket, &stat); err != nil || fmt.Sprint(stat.Ino) != inode {
		return fmt.Errorf("process %d has closed the socket", p)
	}
	if unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
		_ = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	}
	if has, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF); has < size {
		return fmt.Errorf("net.core.wmem_max allows only %d bytes", has)
	}
	return nil
}

// unixPeerInode asks the kernel for the other end of a socket: see sock_diag(7).
func unixPeerInode(fd int) (uint32, error) {
	const showPeer, peerAttribute, replySize, noCookie = 0x4, 2, 16, ^uint64(0)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return 0, err
	}
	type query struct {
		unix.NlMsghdr
		Family, _, _, _     uint8
		States, Inode, Show uint32
		Cookie              uint64
	}
	q := query{Family: unix.AF_UNIX, Inode: uint32(stat.Ino), Show: showPeer, Cookie: noCookie}
	q.Len, q.Type, q.Flags = uint32(binary.Size(q)), unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_REQUEST
	request, _ := binary.Append(nil, binary.NativeEndian, q)

	kernel, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return 0, err
	}
	defer unix.Close(kernel)
	if _, err := unix.Write(kernel, request); err != nil {
		return 0, err
	}
	var reply struct {
		unix.NlMsghdr
		_ [replySize]byte
		unix.RtAttr
		Inode uint32
	}
	buffer := make([]byte, 256)
	if _, err := unix.Read(kernel, buffer); err != nil { // the kernel has answered during the write
		return 0, err
	}
	_, _ = binary.Decode(buffer, binary.NativeEndian, &reply)
	if reply.NlMsghdr.Type != unix.SOCK_DIAG_BY_FAMILY || reply.RtAttr.Type != peerAttribute {
		return 0, fmt.Errorf("the kernel does not name the peer of socket %d", stat.Ino)
	}
	return reply.Inode, nil
}
