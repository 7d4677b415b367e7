//go:build cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

// Built says whether this build has RDMA.
const Built = true

// device belongs to librdmacm, which shares it within the process.
type device struct{ context *C.struct_ibv_context }

// Devices implements [Library].
func (System) Devices() (devices []Device, err error) {
	var count C.int
	list, errno := C.rdma_get_devices(&count)
	if list == nil {
		return nil, check("rdma_get_devices", true, errno)
	}
	defer C.rdma_free_devices(list)
	for _, context := range unsafe.Slice(list, count) {
		devices = append(devices, device{context})
	}
	return devices, nil
}

func (d device) Name() string { return C.GoString(C.ibv_get_device_name(d.context.device)) }

func (d device) Query() (Attributes, error) {
	const chelsio = 0x1425
	var all C.struct_ibv_device_attr_ex
	err := checkCode("ibv_query_device", C.ibv_query_device_ex(d.context, nil, &all))
	a, odp := &all.orig_attr, &all.odp_caps
	return Attributes{
		RegionSize: uint64(a.max_mr_size), Regions: int(a.max_mr), Requests: int(a.max_qp_wr), Segments: int(a.max_sge), Completions: int(a.max_cqe),
		OnDemand: odp.general_caps&C.IBV_ODP_SUPPORT != 0 && odp.per_transport_caps.rc_odp_caps&C.IBV_ODP_SUPPORT_WRITE != 0,
		IWARP:    d.context.device.transport_type == C.IBV_TRANSPORT_IWARP, Firmware: C.GoString(&a.fw_ver[0]), EarlyFlush: a.vendor_id == chelsio,
	}, err
}

func (e *endpoint) Port() (Port, error) {
	var a C.struct_ibv_port_attr
	err := checkCode("ibv_query_port", C.shim_query_port(e.id.verbs, e.id.port_num, &a))
	name, number := e.Device().Name(), int(e.id.port_num)
	port := Port{Active: a.state == C.IBV_PORT_ACTIVE, MTU: 128 << a.active_mtu, Rate: rateOf(name, number), Node: nodeOf(name, number)}
	if route := &e.id.route; route.num_paths > 0 {
		port.PathMTU = 128 << route.path_rec.mtu
	}
	return port, err
}

func (d device) TakeError() (event AsyncError, found bool) {
	_ = syscall.SetNonblock(int(d.context.async_fd), true) // an open device has this descriptor
	for {
		var subject C.uintptr_t
		typ := C.shim_take_async_event(d.context, &subject)
		if typ < 0 { // none is waiting, or the device is gone, which each connection hears of
			return AsyncError{}, false
		}
		cause := errors.New("the RDMA device reports: " + C.GoString(C.ibv_event_type_str(C.enum_ibv_event_type(typ))))
		switch typ {
		case C.IBV_EVENT_CQ_ERR, C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_QP_REQ_ERR, C.IBV_EVENT_QP_ACCESS_ERR:
			return AsyncError{cause, func(q QueuePair) bool { return q.(*queuePair).has(uintptr(subject)) }}, true
		case C.IBV_EVENT_DEVICE_FATAL:
			return AsyncError{fmt.Errorf("%w: %w", cause, syscall.ENODEV), func(QueuePair) bool { return true }}, true
		}
	}
}

// checkCode is check for a call that returns its errno. Some drivers give it with a sign.
func checkCode(call string, code C.int) error {
	if code == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", call, syscall.Errno(max(code, -code)))
}
