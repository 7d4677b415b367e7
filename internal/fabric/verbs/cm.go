//go:build cgo

package verbs

// #cgo LDFLAGS: -lrdmacm -libverbs
// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EventType is the type of a connection manager's event.
type EventType int

// The events.
const (
	AddrResolved   EventType = C.RDMA_CM_EVENT_ADDR_RESOLVED
	AddrError      EventType = C.RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved  EventType = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError     EventType = C.RDMA_CM_EVENT_ROUTE_ERROR
	ConnectRequest EventType = C.RDMA_CM_EVENT_CONNECT_REQUEST
	ConnectError   EventType = C.RDMA_CM_EVENT_CONNECT_ERROR
	Unreachable    EventType = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected       EventType = C.RDMA_CM_EVENT_REJECTED
	Established    EventType = C.RDMA_CM_EVENT_ESTABLISHED
	Disconnected   EventType = C.RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoval  EventType = C.RDMA_CM_EVENT_DEVICE_REMOVAL
	AddrChange     EventType = C.RDMA_CM_EVENT_ADDR_CHANGE
)

// Event is an event of the connection manager, already acknowledged.
type Event struct {
	Type   EventType
	Status int
	Data   []byte
	// Request is the new endpoint of a ConnectRequest. The caller closes it.
	Request *Endpoint
}

// Endpoint is an rdma_cm id with an event channel of its own.
type Endpoint struct {
	id      *C.struct_rdma_cm_id
	channel *C.struct_rdma_event_channel
	events  *poller
}

// NewEndpoint returns an endpoint for reliable connections.
func NewEndpoint() (*Endpoint, error) {
	e := new(Endpoint)
	err := e.openChannel()
	if err == nil {
		var id *C.struct_rdma_cm_id
		rc, errno := C.rdma_create_id(e.channel, &id, nil, C.RDMA_PS_TCP)
		e.id, err = id, check("rdma_create_id", rc != 0, errno)
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Endpoint) openChannel() (err error) {
	channel, errno := C.rdma_create_event_channel()
	if channel == nil {
		return check("rdma_create_event_channel", true, errno)
	}
	e.channel = channel
	e.events, err = newPoller(int(channel.fd))
	return err
}

// adopt gives an incoming id a channel of its own. If it cannot, it drops the id.
func adopt(id *C.struct_rdma_cm_id) *Endpoint {
	e := &Endpoint{id: id}
	if e.openChannel() != nil || C.rdma_migrate_id(id, e.channel) != 0 {
		e.Close()
		return nil
	}
	return e
}

// Next waits for an event, until Interrupt.
func (e *Endpoint) Next() (Event, error) {
	var raw *C.struct_rdma_cm_event
	err := e.events.await(func() error {
		rc, errno := C.rdma_get_cm_event(e.channel, &raw)
		return check("rdma_get_cm_event", rc != 0, errno)
	})
	if err != nil {
		return Event{}, err
	}
	event, id := Event{Type: EventType(raw.event), Status: int(raw.status)}, raw.id
	if param := C.shim_event_param(raw); param.private_data != nil {
		event.Data = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	C.rdma_ack_cm_event(raw)
	if event.Type == ConnectRequest {
		event.Request = adopt(id)
	}
	return event, nil
}

// Interrupt makes Next fail, now and from now on.
func (e *Endpoint) Interrupt() { e.events.close() }

// Close frees the endpoint. Its queue pair must be closed, and Next not running.
func (e *Endpoint) Close() {
	if e.events != nil {
		e.events.close()
	}
	if e.id != nil {
		C.rdma_destroy_id(e.id)
	}
	if e.channel != nil {
		C.rdma_destroy_event_channel(e.channel)
	}
	e.id, e.channel = nil, nil
}

// Device returns the device that binding or resolving has chosen, or nil.
func (e *Endpoint) Device() *Device {
	if e.id.verbs == nil {
		return nil
	}
	return &Device{e.id.verbs}
}

// Listen binds to addr and listens.
func (e *Endpoint) Listen(addr netip.AddrPort, backlog int) error {
	if rc, errno := C.rdma_bind_addr(e.id, sockaddr(addr)); rc != 0 {
		return check("rdma_bind_addr", true, errno)
	}
	rc, errno := C.rdma_listen(e.id, C.int(backlog))
	return check("rdma_listen", rc != 0, errno)
}

// SetTypeOfService sets the IP type of service of the connections to come.
func (e *Endpoint) SetTypeOfService(tos uint8) error {
	rc, errno := C.rdma_set_option(e.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1)
	return check("set the type of service", rc != 0, errno)
}

// ResolveAddr starts to find the device that reaches peer, from local if valid.
func (e *Endpoint) ResolveAddr(local netip.Addr, peer netip.AddrPort, timeout time.Duration) error {
	var from *C.struct_sockaddr
	if local.IsValid() {
		from = sockaddr(netip.AddrPortFrom(local, 0))
	}
	rc, errno := C.rdma_resolve_addr(e.id, from, sockaddr(peer), C.int(timeout.Milliseconds()))
	return check("rdma_resolve_addr", rc != 0, errno)
}

// ResolveRoute starts to find the path to the resolved address.
func (e *Endpoint) ResolveRoute(timeout time.Duration) error {
	rc, errno := C.rdma_resolve_route(e.id, C.int(timeout.Milliseconds()))
	return check("rdma_resolve_route", rc != 0, errno)
}

// Connect starts to connect, with data as private data.
func (e *Endpoint) Connect(data []byte) error {
	rc, errno := C.shim_offer(e.id, unsafe.Pointer(&data[0]), C.uint8_t(len(data)), 0)
	return check("rdma_connect", rc != 0, errno)
}

// Accept answers a request, with data as private data.
func (e *Endpoint) Accept(data []byte) error {
	rc, errno := C.shim_offer(e.id, unsafe.Pointer(&data[0]), C.uint8_t(len(data)), 1)
	return check("rdma_accept", rc != 0, errno)
}

// Reject refuses a request, with as much of reason as InfiniBand carries.
func (e *Endpoint) Reject(reason string) {
	var data [148]byte
	copy(data[:], reason)
	C.rdma_reject(e.id, unsafe.Pointer(&data), C.uint8_t(len(data)))
}

// Disconnect tells the peer that the connection is over.
func (e *Endpoint) Disconnect() { C.rdma_disconnect(e.id) }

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

// String returns rdma-core's name for the event.
func (t EventType) String() string {
	return C.GoString(C.rdma_event_str(C.enum_rdma_cm_event_type(t)))
}
