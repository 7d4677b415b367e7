//go:build cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"
)

// Device is an open RDMA device. librdmacm owns it and shares it within the
// process. It is valid while an endpoint on it is open. Devices are comparable.
type Device struct{ context *C.struct_ibv_context }

// Attributes are a device's limits.
type Attributes struct {
	RegionSize                               uint64
	Regions, Requests, Segments, Completions int
	OnDemand                                 bool
}

// Name returns the device's name, such as mlx5_0.
func (d Device) Name() string { return C.GoString(C.ibv_get_device_name(d.context.device)) }

// Query returns the device's limits.
func (d Device) Query() (Attributes, error) {
	var a C.struct_shim_device
	if rc := C.shim_query(d.context, &a); rc != 0 {
		return Attributes{}, check("ibv_query_device", true, syscall.Errno(rc))
	}
	return Attributes{
		RegionSize: uint64(a.max_region_size), Regions: int(a.max_regions), Requests: int(a.max_requests),
		Segments: int(a.max_segments), Completions: int(a.max_completions), OnDemand: a.on_demand != 0,
	}, nil
}

// Addresses returns the device's GIDs, which on RoCE are IP addresses. Finding
// them in sysfs would take a read for each of a table's thousand or so entries.
func (d Device) Addresses() (addrs []netip.Addr) {
	const most = 4096
	table := make([]C.struct_ibv_gid_entry, most)
	for _, entry := range table[:max(0, C.shim_gids(d.context, &table[0], most))] {
		addrs = append(addrs, netip.AddrFrom16(entry.gid).Unmap())
	}
	return addrs
}

// EachDevice calls visit for each device. It also makes librdmacm close the
// removed devices that nothing uses any more, which the kernel may be waiting for.
func EachDevice(visit func(Device)) {
	var count C.int
	list := C.rdma_get_devices(&count)
	if list == nil {
		return
	}
	defer C.rdma_free_devices(list)
	for _, context := range unsafe.Slice(list, count) {
		visit(Device{context})
	}
}

// AsyncEvents reads a device's asynchronous events.
type AsyncEvents struct {
	device Device
	events *poller
}

// AsyncError is an asynchronous event that breaks a connection.
type AsyncError struct {
	Cause   error
	subject uintptr // 0 for the whole device
}

// Concerns says whether the error has broken q.
func (e AsyncError) Concerns(q *QueuePair) bool {
	return e.subject == 0 || e.subject == q.qpAddress || e.subject == q.cqAddress
}

// AsyncEvents starts reading the device's asynchronous events.
func (d Device) AsyncEvents() (*AsyncEvents, error) {
	events, err := newPoller(int(d.context.async_fd))
	return &AsyncEvents{d, events}, err
}

// Watch calls ready whenever there may be events to Take, until Close.
func (a *AsyncEvents) Watch(ready func()) {
	_ = a.events.await(func() error {
		ready()
		return syscall.EAGAIN
	})
}

// Take returns the next event that is an error, if there is one. It does not wait.
func (a *AsyncEvents) Take() (event AsyncError, found bool) {
	for {
		var subject C.uintptr_t
		typ := C.shim_take_async_event(a.device.context, &subject)
		if typ < 0 {
			return AsyncError{}, false
		}
		cause := errors.New("the RDMA device reports: " + C.GoString(C.ibv_event_type_str(C.enum_ibv_event_type(typ))))
		switch typ {
		case C.IBV_EVENT_CQ_ERR, C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_QP_REQ_ERR, C.IBV_EVENT_QP_ACCESS_ERR:
			return AsyncError{cause, uintptr(subject)}, true
		case C.IBV_EVENT_DEVICE_FATAL:
			return AsyncError{fmt.Errorf("%w: %w", cause, syscall.ENODEV), 0}, true
		}
	}
}

// Close ends the reading, and waits for Watch to return from ready.
func (a *AsyncEvents) Close() { a.events.close() }
