package redirect

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// The table copies packets to the daemon by nfnetlink_log, with one of these prefixes.
const (
	logGroup      = 49300
	heldPrefix    = "qrdma held"
	refusedPrefix = "qrdma refused"
)

// These are from linux/netfilter/nfnetlink_log.h.
const (
	logPacketMessage, logConfigMessage       = 0, 1
	logCommand, logMode, logThreshold        = 1, 2, 5
	logBind, logCopyPacket                   = 1, 2
	logMark, logInDevice, logOutDevice       = 2, 4, 5
	logPayload, logPrefix, logUser, logBytes = 9, 10, 11, 2048
)

// packet is a TCP segment that the table has dropped.
type packet struct {
	prefix   string
	from, to netip.AddrPort
	// incoming means that it came from another host. device is the interface that it took or would have taken.
	incoming   bool
	device     int
	mark, user uint32
	// raw begins with the IP header, which ends at tcp.
	raw []byte
	tcp int
}

// widen gives a netlink socket room for a burst, whatever the host's limit is.
func widen(conn *netlink.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) {
		// Without the capability for this, the first request fails and says so.
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20)
	})
}

// openLog subscribes to the table's packets, each as soon as it is dropped.
func openLog() (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("reach netfilter: %w", err)
	}
	attributes, _ := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: logCommand, Data: []byte{logBind}},
		{Type: logMode, Data: append(binary.BigEndian.AppendUint32(nil, logBytes), logCopyPacket, 0)},
		{Type: logThreshold, Data: binary.BigEndian.AppendUint32(nil, 1)},
	})
	if err = widen(conn); err == nil {
		_, err = conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | logConfigMessage, Flags: netlink.Request | netlink.Acknowledge},
			Data:   slices.Concat([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, be16(logGroup), attributes),
		})
	}
	if err != nil {
		_ = conn.Close()
		return nil, advice.With(fmt.Errorf("take netfilter's log group %d: %w", logGroup, err),
			"redirect needs CAP_NET_ADMIN and the module nfnetlink_log, and only one daemon of a host can have it on")
	}
	return conn, nil
}

// parsePacket declines what is no whole TCP header right behind an IP header.
func parsePacket(message netlink.Message) (p packet, valid bool) {
	const preamble, tcpHeader, ip4Header, ip6Header, ip6Next = 4, 20, 20, 40, 6
	if message.Header.Type != unix.NFNL_SUBSYS_ULOG<<8|logPacketMessage || len(message.Data) < preamble {
		return p, false
	}
	attributes, err := netlink.NewAttributeDecoder(message.Data[preamble:])
	if err != nil {
		return p, false
	}
	attributes.ByteOrder = binary.BigEndian
	for attributes.Next() {
		switch attributes.Type() {
		case logPrefix:
			p.prefix = attributes.String()
		case logInDevice, logOutDevice:
			p.incoming, p.device = attributes.Type() == logInDevice, int(attributes.Uint32())
		case logMark:
			p.mark = attributes.Uint32()
		case logUser:
			p.user = attributes.Uint32()
		case logPayload:
			p.raw = attributes.Bytes()
		}
	}
	f := families[0]
	switch {
	case len(p.raw) < ip4Header:
		return p, false
	case p.raw[0]>>4 == 4:
		p.tcp = max(ip4Header, int(p.raw[0]&0xf)*4)
	case p.raw[ip6Next] == unix.IPPROTO_TCP:
		f, p.tcp = families[1], ip6Header
	default:
		return p, false
	}
	if len(p.raw) < p.tcp+tcpHeader {
		return p, false
	}
	end := func(address uint32, port int) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(p.raw[address:][:f.kind.Bytes])
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(p.raw[p.tcp+port:]))
	}
	p.from, p.to = end(f.source, sourcePort), end(f.destination, destinationPort)
	return p, true
}

// withChecksum returns the packet with the TCP checksum that the kernel had left to the device.
func (p packet) withChecksum() []byte {
	whole := slices.Clone(p.raw)
	segment := whole[p.tcp:]
	clear(segment[tcpChecksum:][:2])
	sum := uint32(unix.IPPROTO_TCP + len(segment))
	for pair := range slices.Chunk(slices.Concat(p.from.Addr().AsSlice(), p.to.Addr().AsSlice(), segment), 2) {
		sum += uint32(binary.BigEndian.Uint16(append(pair, 0)))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	binary.BigEndian.PutUint16(segment[tcpChecksum:], ^uint16(sum))
	return whole
}

// resend sends a SYN that was held, which its socket would do only after a second. device may be 0 for any.
func (p packet) resend(withMark uint32, device int) error {
	if len(p.raw) >= logBytes {
		return errors.New("the packet was not copied whole")
	}
	address := func(addr netip.Addr) unix.Sockaddr {
		if addr.Is4() {
			return &unix.SockaddrInet4{Addr: addr.As4()}
		}
		return &unix.SockaddrInet6{Addr: addr.As16(), ZoneId: uint32(device)}
	}
	fd, err := unix.Socket(int(familyOf(p.to.Addr()).protocol), unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// The route is chosen by the socket, and not by the packet's header.
	err = errors.Join(mark(fd, withMark), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, device), unix.Bind(fd, address(p.from.Addr())))
	if err != nil {
		return err
	}
	return unix.Sendto(fd, p.withChecksum(), 0, address(p.to.Addr()))
}
