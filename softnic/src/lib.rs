//! A software RDMA device beneath unmodified rdma-core.
