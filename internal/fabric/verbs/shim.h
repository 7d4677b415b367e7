// Helpers for what cgo cannot reach, such as macros and linked lists, and for what should take one call.
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>

struct shim_request {
	uint64_t id, remote_addr;
	uint32_t remote_key, segments;
	uint8_t write, signalled;
};

int shim_query_port(struct ibv_context *device, uint8_t port, struct ibv_port_attr *out);
struct ibv_mr *shim_register(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access);
int shim_post(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_sge *list,
	      const struct ibv_sge *receives, int receive_count,
	      const struct shim_request *requests, int request_count,
	      const struct ibv_sge *segments, int segment_count);
int shim_poll(struct ibv_cq *cq, struct ibv_wc *polled, int max, int64_t spin_ns, bool arm);
int shim_take_cq_event(struct ibv_comp_channel *channel);
int shim_take_async_event(struct ibv_context *device, uintptr_t *subject);
int shim_offer(struct rdma_cm_id *id, const void *data, uint8_t length, int accept);
