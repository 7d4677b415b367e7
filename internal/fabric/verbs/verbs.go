// Package verbs is a thin layer of cgo on librdmacm and libibverbs. A batch
// costs one call, C holds no Go pointer, and every wait is on Go's poller.
//
// This file has the interface, so that tests can put a model of a NIC in the place of [System].
package verbs

import (
	"errors"
	"net/netip"
	"time"
	"unsafe"

	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
)

// Library is one host's RDMA.
type Library interface {
	// Names lists the devices, and opens none.
	Names() ([]string, error)
	// Addresses lists the addresses of the host's interfaces, with their subnets.
	Addresses() ([]netip.Prefix, error)
	// Source returns the address from which the host would reach peer, if it can.
	Source(peer netip.Addr) netip.Addr
	// LockedMemory returns how much the process may pin, and how much it has.
	LockedMemory() (limit, pinned uint64)
	NewEndpoint() (Endpoint, error)
	// Devices opens all devices. It also closes the removed ones that nothing uses any
	// more, which the kernel may be waiting for.
	Devices() ([]Device, error)
}

// Endpoint is an rdma_cm id with an event channel of its own.
type Endpoint interface {
	// Next waits for an event, until Interrupt.
	Next() (Event, error)
	// Interrupt makes Next fail, now and from now on.
	Interrupt()
	// Close frees the endpoint. Its queue pair must be closed, and Next not running.
	Close() error

	// Device returns the device that binding or resolving has chosen, or nil.
	Device() Device
	// Port describes the port of that device.
	Port() (Port, error)
	NewQueuePair(ProtectionDomain, Capacity) (QueuePair, error)

	SetTypeOfService(uint8) error
	// SetAckTimeout comes before ResolveRoute or Accept. The time is 4.096 µs << exponent.
	SetAckTimeout(exponent uint8) error
	Bind(netip.AddrPort) error
	Listen(backlog int) error
	// ResolveAddr starts to find the device that reaches peer, from local if that is valid.
	ResolveAddr(local netip.Addr, peer netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	Connect(privateData []byte) error
	Accept(privateData []byte) error
	// Reject refuses a request, with as much of reason as InfiniBand carries.
	Reject(reason string) error
	Disconnect() error
}

// Device is an open device, valid while an endpoint on it is open. Devices are comparable.
type Device interface {
	Name() string
	Query() (Attributes, error)
	NewProtectionDomain() (ProtectionDomain, error)
	// TakeError returns the next error in the device's one queue of asynchronous events. It does not wait.
	TakeError() (event AsyncError, found bool)
}

// Attributes are a device's limits.
type Attributes struct {
	RegionSize                               uint64
	Regions, Requests, Segments, Completions int
	OnDemand, IWARP                          bool
	Firmware                                 string
	// EarlyFlush means that the library reports a flush while the device may still write. Only
	// destroying the queue pair waits for the device.
	EarlyFlush bool
}

// Port is one port of a device.
type Port struct {
	Active bool
	Rate   uint64 // bytes a second, or 0 if it is unknown
	MTU    int
	Node   numa.Node
	// PathMTU is the size of the endpoint's packets, or 0 if it has no route or is on iWARP.
	PathMTU int
}

// AsyncError is an asynchronous event that breaks a connection.
type AsyncError struct {
	Cause    error
	Concerns func(QueuePair) bool
}

// ProtectionDomain ties memory regions to the queue pairs that may use them.
type ProtectionDomain interface {
	// Register registers mem, which must not be the Go heap's.
	Register(mem []byte, access Access) (Region, error)
	// Close frees the domain. Its regions and queue pairs must be closed.
	Close() error
}

// Access is a set of rights to registered memory. With none, the device may only read it.
type Access uint

// The rights. These and the other numbers here are rdma-core's, as shim.c asserts.
const (
	LocalWrite  Access = 1
	RemoteWrite Access = LocalWrite | 2
	OnDemand    Access = 1 << 6
	// Relaxed lets the device reorder its accesses up to a completion. One that cannot ignores it.
	Relaxed Access = 1 << 20
)

// Region is registered memory.
type Region struct {
	Registration
	Addr, Size          uint64
	LocalKey, RemoteKey uint32
}

// Registration is the device's hold on a region.
type Registration interface {
	// Prefetch returns once part of an on-demand region can be written without a fault.
	Prefetch(offset uint64, length uint32) error
	Close() error
}

// Address returns where mem begins.
func Address(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

// QueuePair is a reliable connection's queues, with one completion queue for both.
type QueuePair interface {
	// Post posts the receives, and then the requests as one chain. One goroutine at a time may call it.
	Post(receives []Segment, requests []Request, segments []Segment) error
	// Poll fills the start of into with completions, and tries for as long as spin to find one.
	// With arm, the next one that it does not return ends a Wait, unless the spin has found any.
	Poll(into []Completion, spin time.Duration, arm bool) ([]Completion, error)
	// Wait sleeps until the armed queue has a completion, or until Interrupt.
	Wait() error
	// Interrupt makes Wait fail, now and from now on.
	Interrupt()

	// SetRNRTimer sets, by InfiniBand's code, how long a peer waits that finds this end not ready.
	SetRNRTimer(code uint8) error
	Timers() (Timers, error)
	// Fail moves the queues to the error state, which flushes their requests.
	Fail() error
	// Close destroys the queues. No other call may be under way.
	Close() error
}

// Timers are as a queue pair has them.
type Timers struct{ AckTimeout, RNRTimer uint8 }

// Capacity sizes a queue pair.
type Capacity struct {
	Requests, Receives int
	Segments           int // of one request
	Batch              int // requests in one Post
}

// Segment is a piece of registered memory, laid out as struct ibv_sge.
type Segment struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// Request is a WRITE or a SEND, laid out as struct shim_request.
type Request struct {
	ID         uint64
	RemoteAddr uint64
	RemoteKey  uint32
	// Segments is how many of the batch's segments are this request's.
	Segments         uint32
	Write, Signalled bool
}

// Completion is laid out as struct ibv_wc. A receive's ID is the address of its buffer.
type Completion struct {
	ID     uint64
	Status uint32
	_      [2]uint32
	Length uint32
	_      [3]uint64
}

// The statuses that have a meaning of their own.
const Success, Flushed = 0, 5

// ErrFlushed is the status of the requests of a queue pair that has failed for another reason.
var ErrFlushed = errors.New("work completion: flushed, because the connection has failed")

// Err names the completion's status, unless it is success.
func (c Completion) Err() error {
	switch c.Status {
	case Success:
		return nil
	case Flushed:
		return ErrFlushed
	}
	return errors.New("work completion: " + statusName(c.Status))
}

// EventType is the type of a connection manager's event.
type EventType int

// The events.
const (
	AddrResolved   EventType = 0
	AddrError      EventType = 1
	RouteResolved  EventType = 2
	RouteError     EventType = 3
	ConnectRequest EventType = 4
	ConnectError   EventType = 6
	Unreachable    EventType = 7
	Rejected       EventType = 8
	Established    EventType = 9
	Disconnected   EventType = 10
	DeviceRemoval  EventType = 11
	AddrChange     EventType = 14
)

// Event is an event of the connection manager, already acknowledged.
type Event struct {
	Type   EventType
	Status int
	Data   []byte
	// Request is the new endpoint of a ConnectRequest, which the caller closes. Without it, Lost says why.
	Request Endpoint
	Lost    error
}
