//go:build cgo

package verbs

// #cgo LDFLAGS: -lrdmacm -libverbs
// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

type endpoint struct {
	id      *C.struct_rdma_cm_id
	channel *C.struct_rdma_event_channel
	events  *poller
}

// NewEndpoint implements [Library].
func (System) NewEndpoint() (Endpoint, error) {
	e := new(endpoint)
	err := e.openChannel()
	if err == nil {
		var id *C.struct_rdma_cm_id
		rc, errno := C.rdma_create_id(e.channel, &id, nil, C.RDMA_PS_TCP)
		e.id, err = id, check("rdma_create_id", rc != 0, errno)
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

func (e *endpoint) openChannel() (err error) {
	channel, errno := C.rdma_create_event_channel()
	if channel == nil {
		return check("rdma_create_event_channel", true, errno)
	}
	e.channel = channel
	e.events, err = newPoller(int(channel.fd))
	return err
}

// adopt gives an incoming id a channel of its own. If it cannot, it drops the id.
func adopt(id *C.struct_rdma_cm_id) (Endpoint, error) {
	e := &endpoint{id: id}
	err := e.openChannel()
	if err == nil {
		rc, errno := C.rdma_migrate_id(id, e.channel)
		err = check("rdma_migrate_id", rc != 0, errno)
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

func (e *endpoint) Next() (Event, error) {
	var raw *C.struct_rdma_cm_event
	err := e.events.await(func() error {
		rc, errno := C.rdma_get_cm_event(e.channel, &raw)
		return check("rdma_get_cm_event", rc != 0, errno)
	})
	if err != nil {
		return Event{}, err
	}
	event, id := Event{Type: EventType(raw.event), Status: int(raw.status)}, raw.id
	if param := (*C.struct_rdma_conn_param)(unsafe.Pointer(&raw.param)); param.private_data != nil {
		event.Data = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	if rc, errno := C.rdma_ack_cm_event(raw); rc != 0 {
		return Event{}, check("rdma_ack_cm_event", true, errno)
	}
	if event.Type == ConnectRequest {
		event.Request, event.Lost = adopt(id)
	}
	return event, nil
}

func (e *endpoint) Interrupt() { e.events.close() }

func (e *endpoint) Close() (err error) {
	if e.events != nil {
		e.events.close()
	}
	if e.id != nil {
		rc, errno := C.rdma_destroy_id(e.id)
		err = check("rdma_destroy_id", rc != 0, errno)
	}
	if e.channel != nil {
		C.rdma_destroy_event_channel(e.channel)
	}
	e.id, e.channel = nil, nil
	return err
}

func (e *endpoint) Device() Device {
	if e.id.verbs == nil {
		return nil
	}
	return device{e.id.verbs}
}

func (e *endpoint) Bind(addr netip.AddrPort) error {
	rc, errno := C.rdma_bind_addr(e.id, sockaddr(addr))
	return check("rdma_bind_addr", rc != 0, errno)
}

func (e *endpoint) Listen(backlog int) error {
	rc, errno := C.rdma_listen(e.id, C.int(backlog))
	return check("rdma_listen", rc != 0, errno)
}

func (e *endpoint) SetTypeOfService(tos uint8) error {
	rc, errno := C.rdma_set_option(e.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1)
	return check("set the type of service", rc != 0, errno)
}

func (e *endpoint) SetAckTimeout(exponent uint8) error {
	rc, errno := C.rdma_set_option(e.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&exponent), 1)
	return check("set the ACK timeout", rc != 0, errno)
}

func (e *endpoint) ResolveAddr(local netip.Addr, peer netip.AddrPort, timeout time.Duration) error {
	var from *C.struct_sockaddr
	if local.IsValid() {
		from = sockaddr(netip.AddrPortFrom(local, 0))
	}
	rc, errno := C.rdma_resolve_addr(e.id, from, sockaddr(peer), C.int(timeout.Milliseconds()))
	return check("rdma_resolve_addr", rc != 0, errno)
}

func (e *endpoint) ResolveRoute(timeout time.Duration) error {
	rc, errno := C.rdma_resolve_route(e.id, C.int(timeout.Milliseconds()))
	return check("rdma_resolve_route", rc != 0, errno)
}

func (e *endpoint) Connect(data []byte) error {
	rc, errno := C.shim_offer(e.id, unsafe.Pointer(&data[0]), C.uint8_t(len(data)), 0)
	return check("rdma_connect", rc != 0, errno)
}

func (e *endpoint) Accept(data []byte) error {
	rc, errno := C.shim_offer(e.id, unsafe.Pointer(&data[0]), C.uint8_t(len(data)), 1)
	return check("rdma_accept", rc != 0, errno)
}

func (e *endpoint) Reject(reason string) error {
	var data [148]byte
	copy(data[:], reason)
	rc, errno := C.rdma_reject(e.id, unsafe.Pointer(&data), C.uint8_t(len(data)))
	gaveUp := errors.Is(errno, unix.EINVAL) || errors.Is(errno, unix.ECONNRESET) // the second is iWARP's
	return check("rdma_reject", rc != 0 && !gaveUp, errno)
}

func (e *endpoint) Disconnect() error {
	rc, errno := C.rdma_disconnect(e.id)
	return check("rdma_disconnect", rc != 0, errno)
}

func sockaddr(addr netip.AddrPort) *C.struct_sockaddr {
	var port [2]byte
	binary.BigEndian.PutUint16(port[:], addr.Port())
	networkPort, ip := binary.NativeEndian.Uint16(port[:]), addr.Addr().Unmap()
	if ip.Is4() {
		return (*C.struct_sockaddr)(unsafe.Pointer(&unix.RawSockaddrInet4{Family: unix.AF_INET, Port: networkPort, Addr: ip.As4()}))
	}
	raw := &unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: networkPort, Addr: ip.As16()}
	if link, err := net.InterfaceByName(ip.Zone()); err == nil {
		raw.Scope_id = uint32(link.Index)
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw))
}
