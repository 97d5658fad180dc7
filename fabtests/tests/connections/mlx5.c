/* Preloaded as libmlx5.so.1, this holds Soft-RoCE to rules that only mlx5 has, and counts what it sees. */

#include <dlfcn.h>
#include <errno.h>

#include <infiniband/mlx5dv.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))
#define BLOCK 64

int made_without_scatter, destroyed_too_early, started_with_seven_retries;

/* The one queue pair whose last-WQE event is still to be read. */
static struct ibv_qp *draining;
static int polls_until_drained;

bool mlx5dv_is_supported(struct ibv_device *device)
{
	return true;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				struct mlx5dv_qp_init_attr *own)
{
	made_without_scatter += own->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS &&
				own->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
	return ibv_create_qp_ex(context, attr);
}

/* The limit is on a queue's blocks, and an entry takes more of them the more it holds inline. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	unsigned blocks = 1 + (attr->cap.max_inline_data + BLOCK - 1) / BLOCK;

	if (attr->cap.max_send_wr * blocks > 8192) {
		errno = EINVAL;
		return NULL;
	}
	return REAL(ibv_create_qp)(pd, attr);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	started_with_seven_retries += mask & IBV_QP_RETRY_CNT && attr->retry_cnt == 7;
	if (qp->srq && mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_ERR && qp->state != IBV_QPS_ERR) {
		draining = qp;
		polls_until_drained = 3;
	}
	return REAL(ibv_modify_qp)(qp, attr, mask);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (!draining || draining->context != context || polls_until_drained--) {
		errno = EAGAIN;
		return -1;
	}
	*event = (struct ibv_async_event){.element.qp = draining, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
	draining = NULL;
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	if (qp == draining) {
		destroyed_too_early++;
		draining = NULL;
	}
	return REAL(ibv_destroy_qp)(qp);
}
