# Add to another example: KV hand-offs over RDMA. The namespace must allow IPC_LOCK, and the names
# are those of your device plugin and secondary network.
worker:
  rdma: {enabled: true, resource: rdma/hca}
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: rdma-network
