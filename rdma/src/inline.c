/* Set-up verbs that exist only as inline functions. The data path calls the
 * drivers' function pointers straight from Rust. */

#include <string.h>

#include <infiniband/verbs.h>

/* The installed header may be older or newer than the bindings, so the caller
 * says how large its structure is. */
int oxfab_query_port(struct ibv_context *context, uint8_t port, void *out, size_t size)
{
	struct ibv_port_attr attr = {0};
	int error = ibv_query_port(context, port, &attr);

	memcpy(out, &attr, size < sizeof(attr) ? size : sizeof(attr));
	return error;
}

struct ibv_qp *oxfab_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	return ibv_create_qp_ex(context, attr);
}
