//go:build cgo

package verbs

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"
)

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

// Completion is laid out as struct shim_completion. A receive's ID is the
// address of its buffer.
type Completion struct {
	ID     uint64
	Length uint32
	status uint32
}

// ErrFlushed is the status of the requests of a queue pair that has failed for
// another reason.
var ErrFlushed = errors.New("work completion: flushed, because the connection has failed")

// Err names the completion's status, unless it is success.
func (c Completion) Err() error {
	switch c.status {
	case C.IBV_WC_SUCCESS:
		return nil
	case C.IBV_WC_WR_FLUSH_ERR:
		return ErrFlushed
	}
	return errors.New("work completion: " + C.GoString(C.ibv_wc_status_str(c.status)))
}

// Capacity sizes a queue pair.
type Capacity struct {
	Requests, Receives int
	Segments           int // of one request
	Batch              int // requests in one Post
}

// QueuePair is a reliable connection's queues, with one completion queue for both.
type QueuePair struct {
	endpoint *Endpoint
	channel  *C.struct_ibv_comp_channel
	cq       *C.struct_ibv_cq
	events   *poller
	chain    *C.struct_ibv_send_wr
	list     *C.struct_ibv_sge

	qpAddress, cqAddress uintptr
}

// NewQueuePair gives the endpoint its queues.
func (e *Endpoint) NewQueuePair(pd *ProtectionDomain, capacity Capacity) (*QueuePair, error) {
	q := &QueuePair{endpoint: e}
	if err := q.create(pd, capacity); err != nil {
		q.Close()
		return nil, err
	}
	q.qpAddress, q.cqAddress = uintptr(unsafe.Pointer(e.id.qp)), uintptr(unsafe.Pointer(q.cq))
	q.chain = (*C.struct_ibv_send_wr)(C.malloc(C.size_t(capacity.Batch) * C.sizeof_struct_ibv_send_wr))
	q.list = (*C.struct_ibv_sge)(C.malloc(C.size_t(capacity.Batch*capacity.Segments) * C.sizeof_struct_ibv_sge))
	return q, nil
}

func (q *QueuePair) create(pd *ProtectionDomain, capacity Capacity) (err error) {
	id := q.endpoint.id
	if q.channel, err = C.ibv_create_comp_channel(id.verbs); q.channel == nil {
		return check("ibv_create_comp_channel", true, err)
	}
	if q.events, err = newPoller(int(q.channel.fd)); err != nil {
		return err
	}
	// After an error every request completes, signalled or not.
	if q.cq, err = C.ibv_create_cq(id.verbs, C.int(capacity.Requests+capacity.Receives), nil, q.channel, 0); q.cq == nil {
		return check("ibv_create_cq", true, err)
	}
	attr := C.struct_ibv_qp_init_attr{send_cq: q.cq, recv_cq: q.cq, qp_type: C.IBV_QPT_RC, cap: C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(capacity.Requests), max_send_sge: C.uint32_t(capacity.Segments),
		max_recv_wr: C.uint32_t(capacity.Receives), max_recv_sge: 1,
	}}
	rc, errno := C.rdma_create_qp(id, pd.pd, &attr)
	return check("rdma_create_qp", rc != 0, errno)
}

// Post posts the receives, and then the requests as one chain. One goroutine at
// a time may call it.
func (q *QueuePair) Post(receives []Segment, requests []Request, segments []Segment) error {
	rc := C.shim_post(q.endpoint.id.qp, q.chain, q.list,
		(*C.struct_ibv_sge)(unsafe.Pointer(unsafe.SliceData(receives))), C.int(len(receives)),
		(*C.struct_shim_request)(unsafe.Pointer(unsafe.SliceData(requests))), C.int(len(requests)),
		(*C.struct_ibv_sge)(unsafe.Pointer(unsafe.SliceData(segments))), C.int(len(segments)))
	if rc != 0 {
		return check("post work requests", true, syscall.Errno(max(rc, -rc)))
	}
	return nil
}

// Poll fills the start of into with completions. With arm, the next completion
// that it does not return ends a Wait.
func (q *QueuePair) Poll(into []Completion, arm bool) ([]Completion, error) {
	var armed C.int
	if arm {
		armed = 1
	}
	n, errno := C.shim_poll(q.cq, (*C.struct_shim_completion)(unsafe.Pointer(&into[0])), C.int(len(into)), armed)
	if n < 0 {
		return nil, check("poll the completion queue", true, errno)
	}
	return into[:n], nil
}

// Wait sleeps until the armed queue has a completion, or until Interrupt.
func (q *QueuePair) Wait() error {
	return q.events.await(func() error {
		rc, errno := C.shim_take_cq_event(q.channel)
		return check("ibv_get_cq_event", rc != 0, errno)
	})
}

// Interrupt makes Wait fail, now and from now on.
func (q *QueuePair) Interrupt() { q.events.close() }

// Close destroys the queues. Once it returns, the device does nothing more for
// this connection. No other call may be under way.
func (q *QueuePair) Close() {
	if q.events != nil {
		q.events.close()
	}
	if q.endpoint.id.qp != nil {
		C.rdma_destroy_qp(q.endpoint.id)
	}
	if q.cq != nil {
		C.ibv_destroy_cq(q.cq)
	}
	if q.channel != nil {
		C.ibv_destroy_comp_channel(q.channel)
	}
	C.free(unsafe.Pointer(q.chain))
	C.free(unsafe.Pointer(q.list))
}
