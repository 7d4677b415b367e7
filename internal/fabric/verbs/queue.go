//go:build cgo

package verbs

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"
)

type queuePair struct {
	id      *C.struct_rdma_cm_id
	channel *C.struct_ibv_comp_channel
	cq      *C.struct_ibv_cq
	events  *poller
	chain   *C.struct_ibv_send_wr
	list    *C.struct_ibv_sge

	addresses [2]uintptr // by which asynchronous events name the two queues
}

// queuesMade spreads the completion queues over the device's interrupts.
var queuesMade atomic.Uint32

func (e *endpoint) NewQueuePair(pd ProtectionDomain, capacity Capacity) (QueuePair, error) {
	q := &queuePair{id: e.id}
	if err := q.create(pd.(protectionDomain), capacity); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	q.addresses = [...]uintptr{uintptr(unsafe.Pointer(e.id.qp)), uintptr(unsafe.Pointer(q.cq))}
	q.chain = (*C.struct_ibv_send_wr)(C.malloc(C.size_t(capacity.Batch) * C.sizeof_struct_ibv_send_wr))
	q.list = (*C.struct_ibv_sge)(C.malloc(C.size_t(capacity.Batch*capacity.Segments) * C.sizeof_struct_ibv_sge))
	return q, nil
}

func (q *queuePair) create(pd protectionDomain, capacity Capacity) (err error) {
	device := q.id.verbs
	if q.channel, err = C.ibv_create_comp_channel(device); q.channel == nil {
		return check("ibv_create_comp_channel", true, err)
	}
	if q.events, err = newPoller(int(q.channel.fd)); err != nil {
		return err
	}
	vector := C.int(queuesMade.Add(1) % uint32(max(1, device.num_comp_vectors)))
	// After an error every request completes, signalled or not.
	if q.cq, err = C.ibv_create_cq(device, C.int(capacity.Requests+capacity.Receives), nil, q.channel, vector); q.cq == nil {
		return check("ibv_create_cq", true, err)
	}
	attr := C.struct_ibv_qp_init_attr{send_cq: q.cq, recv_cq: q.cq, qp_type: C.IBV_QPT_RC, cap: C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(capacity.Requests), max_send_sge: C.uint32_t(capacity.Segments),
		max_recv_wr: C.uint32_t(capacity.Receives), max_recv_sge: 1,
	}}
	rc, errno := C.rdma_create_qp(q.id, pd.pd, &attr)
	return check("rdma_create_qp", rc != 0, errno)
}

func (q *queuePair) has(address uintptr) bool {
	return address == q.addresses[0] || address == q.addresses[1]
}

func (q *queuePair) Post(receives []Segment, requests []Request, segments []Segment) error {
	return checkCode("post work requests", C.shim_post(q.id.qp, q.chain, q.list,
		(*C.struct_ibv_sge)(unsafe.Pointer(unsafe.SliceData(receives))), C.int(len(receives)),
		(*C.struct_shim_request)(unsafe.Pointer(unsafe.SliceData(requests))), C.int(len(requests)),
		(*C.struct_ibv_sge)(unsafe.Pointer(unsafe.SliceData(segments))), C.int(len(segments))))
}

func (q *queuePair) Poll(into []Completion, spin time.Duration, arm bool) ([]Completion, error) {
	n, errno := C.shim_poll(q.cq, (*C.struct_ibv_wc)(unsafe.Pointer(&into[0])), C.int(len(into)), C.int64_t(spin), C.bool(arm))
	if n < 0 {
		return nil, check("poll the completion queue", true, errno)
	}
	return into[:n], nil
}

func (q *queuePair) Wait() error {
	return q.events.await(func() error {
		rc, errno := C.shim_take_cq_event(q.channel)
		return check("ibv_get_cq_event", rc != 0, errno)
	})
}

func (q *queuePair) Interrupt() { q.events.close() }

func (q *queuePair) SetRNRTimer(code uint8) error {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS, min_rnr_timer: C.uint8_t(code)}
	return checkCode("set the RNR timer", C.ibv_modify_qp(q.id.qp, &attr, C.IBV_QP_STATE|C.IBV_QP_MIN_RNR_TIMER))
}

func (q *queuePair) Timers() (Timers, error) {
	var attr C.struct_ibv_qp_attr
	var created C.struct_ibv_qp_init_attr
	err := checkCode("ibv_query_qp", C.ibv_query_qp(q.id.qp, &attr, C.IBV_QP_TIMEOUT|C.IBV_QP_MIN_RNR_TIMER, &created))
	return Timers{AckTimeout: uint8(attr.timeout), RNRTimer: uint8(attr.min_rnr_timer)}, err
}

func (q *queuePair) Fail() error {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}
	return checkCode("move to the error state", C.ibv_modify_qp(q.id.qp, &attr, C.IBV_QP_STATE))
}

func (q *queuePair) Close() error {
	if q.events != nil {
		q.events.close()
	}
	C.free(unsafe.Pointer(q.chain))
	C.free(unsafe.Pointer(q.list))
	// rdma_destroy_qp would drop the result. Each part is held by the one before, so a failure ends it.
	if qp := q.id.qp; qp != nil {
		q.id.qp = nil
		if err := checkCode("ibv_destroy_qp", C.ibv_destroy_qp(qp)); err != nil {
			return err
		}
	}
	if q.cq != nil {
		if err := checkCode("ibv_destroy_cq", C.ibv_destroy_cq(q.cq)); err != nil {
			return err
		}
	}
	if q.channel == nil {
		return nil
	}
	return checkCode("ibv_destroy_comp_channel", C.ibv_destroy_comp_channel(q.channel))
}

func statusName(status uint32) string { return C.GoString(C.ibv_wc_status_str(status)) }
