//go:build cgo

#include "shim.h"

#include <errno.h>
#include <malloc.h>
#include <string.h>
#include <time.h>

// verbs.go has these numbers, so that it builds without C.
_Static_assert(IBV_ACCESS_LOCAL_WRITE == 1 && IBV_ACCESS_REMOTE_WRITE == 2 && IBV_ACCESS_ON_DEMAND == 1 << 6 &&
	       IBV_ACCESS_RELAXED_ORDERING == 1 << 20, "rights");
_Static_assert(sizeof(struct ibv_wc) == 48 && offsetof(struct ibv_wc, status) == 8 && offsetof(struct ibv_wc, byte_len) == 20, "layout");
_Static_assert(IBV_WC_SUCCESS == 0 && IBV_WC_WR_FLUSH_ERR == 5, "statuses");
_Static_assert(RDMA_CM_EVENT_ADDR_RESOLVED == 0 && RDMA_CM_EVENT_CONNECT_REQUEST == 4 && RDMA_CM_EVENT_CONNECT_ERROR == 6 &&
	       RDMA_CM_EVENT_DEVICE_REMOVAL == 11 && RDMA_CM_EVENT_ADDR_CHANGE == 14, "events");

#ifdef M_ARENA_MAX
// librdmacm from before April 2024 orders its devices by an int of their addresses'
// difference. If a device that comes later lies in another thread's arena, that
// overflows: the library loses a live device, and deadlocks if it was the last.
__attribute__((constructor)) static void keep_to_one_arena(void)
{
	mallopt(M_ARENA_MAX, 1);
}
#endif

int shim_query_port(struct ibv_context *device, uint8_t port, struct ibv_port_attr *out)
{
	return ibv_query_port(device, port, out);
}

struct ibv_mr *shim_register(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access)
{
	return ibv_reg_mr(pd, (void *)addr, length, access);
}

// A receive's id is its buffer's address. chain and list are scratch space.
int shim_post(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_sge *list,
	      const struct ibv_sge *receives, int receive_count,
	      const struct shim_request *requests, int request_count,
	      const struct ibv_sge *segments, int segment_count)
{
	for (int i = 0; i < receive_count; i++) {
		struct ibv_sge buffer = receives[i];
		struct ibv_recv_wr *bad, receive = {.wr_id = buffer.addr, .sg_list = &buffer, .num_sge = 1};
		int err = ibv_post_recv(qp, &receive, &bad);

		if (err)
			return err;
	}
	if (request_count == 0)
		return 0;

	memcpy(list, segments, segment_count * sizeof(*list));
	for (int i = 0; i < request_count; i++) {
		const struct shim_request *r = &requests[i];

		chain[i] = (struct ibv_send_wr){
			.wr_id = r->id,
			.next = i + 1 < request_count ? &chain[i + 1] : NULL,
			.sg_list = list,
			.num_sge = r->segments,
			.opcode = r->write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = r->signalled ? IBV_SEND_SIGNALED : 0,
			.wr.rdma = {.remote_addr = r->remote_addr, .rkey = r->remote_key},
		};
		list += r->segments;
	}
	struct ibv_send_wr *bad;
	return ibv_post_send(qp, chain, &bad);
}

static int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// The spin is here, since Go's scheduler would park a locked thread at each turn.
int shim_poll(struct ibv_cq *cq, struct ibv_wc *polled, int max, int64_t spin_ns, bool arm)
{
	int n = 0;

	if (spin_ns > 0) {
		int64_t end = now_ns() + spin_ns;

		do
			n = ibv_poll_cq(cq, max, polled);
		while (n == 0 && now_ns() < end);
	}
	if (n == 0) {
		// Arming comes first, so that a completion is either returned or announced.
		if (arm && (errno = ibv_req_notify_cq(cq, 0)))
			return -1;
		n = ibv_poll_cq(cq, max, polled);
	}
	return n;
}

int shim_take_cq_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(channel, &cq, &context))
		return -1;
	ibv_ack_cq_events(cq, 1);
	return 0;
}

// Returns the event's type. The subject is a queue's address, if it has one.
int shim_take_async_event(struct ibv_context *device, uintptr_t *subject)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(device, &event))
		return -1;
	*subject = (uintptr_t)event.element.qp;
	ibv_ack_async_event(&event);
	return event.event_type;
}

int shim_offer(struct rdma_cm_id *id, const void *data, uint8_t length, int accept)
{
	struct rdma_conn_param param = {
		.private_data = data,
		.private_data_len = length,
		// 7 would mean for ever on Soft-RoCE.
		.retry_count = 6,
		// For ever: a page fault at the receiver must not use up the retries.
		// The protocol's heartbeats bound the wait.
		.rnr_retry_count = 7,
	};

	return accept ? rdma_accept(id, &param) : rdma_connect(id, &param);
}
