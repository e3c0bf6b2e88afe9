"""The replay buffer: storage, samplers, the shard, its gRPC server, and clients for many shards."""
