def sharing_for_nccl(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
