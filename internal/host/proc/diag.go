package proc

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// This file asks the kernel about sockets. The layouts are those of sock_diag(7).

const (
	allStates = ^uint32(0)
	noCookie  = ^uint64(0)
)

func diagnose(request any, flags netlink.HeaderFlags) ([]netlink.Message, error) {
	kernel, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	data, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return nil, err
	}
	return kernel.Execute(netlink.Message{Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | flags}, Data: data})
}

// unixPeer returns the other end of a unix socket.
func unixPeer(fd int) (Socket, error) {
	const showPeer, peerAttribute = 0x4, 2
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return 0, err
	}
	messages, err := diagnose(struct {
		Family, _, _, _     uint8
		States, Inode, Show uint32
		Cookie              uint64
	}{Family: unix.AF_UNIX, Inode: uint32(stat.Ino), Show: showPeer, Cookie: noCookie}, 0)
	if err != nil {
		return 0, err
	}
	var reply struct {
		_ [16]byte
		unix.RtAttr
		Inode uint32
	}
	if _, err := binary.Decode(messages[0].Data, binary.NativeEndian, &reply); err != nil || reply.Type != peerAttribute {
		return 0, errors.New("the kernel does not name the socket's peer")
	}
	return Socket(reply.Inode), nil
}

// inetID has its ports and addresses in network order.
type inetID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                uint64
}

type inetRequest struct {
	Family, Protocol, _, _ uint8
	States                 uint32
	ID                     inetID
}

// tcpSocket is one of this host's. Its addresses are unmapped.
type tcpSocket struct {
	// Socket is 0 while no process has it: before it is accepted, and after it is closed.
	Socket
	local, remote netip.AddrPort
	state         uint8
	// unread is how many bytes have come that its process has yet to read.
	unread uint32
}

func (s tcpSocket) listening() bool   { return s.state == unix.BPF_TCP_LISTEN }
func (s tcpSocket) established() bool { return s.state == unix.BPF_TCP_ESTABLISHED }

// askTCP returns no socket if the kernel knows none or cannot be asked.
func askTCP(request inetRequest, flags netlink.HeaderFlags) (sockets []tcpSocket) {
	request.Protocol, request.States, request.ID.Cookie = unix.IPPROTO_TCP, allStates, noCookie
	messages, _ := diagnose(request, flags)
	for _, message := range messages {
		var reply struct {
			Family, State, _, _ uint8
			ID                  inetID
			_, Unread, _, _     uint32
			Inode               uint32
		}
		if _, err := binary.Decode(message.Data, binary.NativeEndian, &reply); err != nil {
			continue
		}
		address := func(raw [16]byte, port [2]byte) netip.AddrPort {
			addr := netip.AddrFrom16(raw).Unmap()
			if reply.Family == unix.AF_INET {
				addr = netip.AddrFrom4([4]byte(raw[:]))
			}
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port[:]))
		}
		id := reply.ID
		sockets = append(sockets, tcpSocket{Socket(reply.Inode), address(id.Local, id.LocalPort), address(id.Remote, id.RemotePort), reply.State, reply.Unread})
	}
	return sockets
}

// tcpSockets is not read in one step, so it can miss a socket that is accepted meanwhile.
func tcpSockets() []tcpSocket {
	return append(askTCP(inetRequest{Family: unix.AF_INET}, netlink.Dump), askTCP(inetRequest{Family: unix.AF_INET6}, netlink.Dump)...)
}

// SocketFor returns the TCP socket that a packet from remote to local would come to, which may be
// a listener. device is the index of the interface that the packet would come in on, or 0.
func SocketFor(local, remote netip.AddrPort, device int) Socket {
	return lookUpTCP(local, remote, device).Socket
}

// Connecting is [SocketFor] for a socket that has sent a SYN, and has had no answer yet.
func Connecting(local, remote netip.AddrPort, device int) Socket {
	if found := lookUpTCP(local, remote, device); found.state == unix.BPF_TCP_SYN_SENT {
		return found.Socket
	}
	return 0
}

func lookUpTCP(local, remote netip.AddrPort, device int) tcpSocket {
	request := inetRequest{Family: unix.AF_INET6, ID: inetID{Interface: uint32(device)}}
	if local.Addr().Is4() {
		request.Family = unix.AF_INET
	}
	copy(request.ID.Local[:], local.Addr().AsSlice())
	copy(request.ID.Remote[:], remote.Addr().AsSlice())
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], remote.Port())
	if found := askTCP(request, 0); len(found) > 0 {
		return found[0]
	}
	return tcpSocket{}
}
