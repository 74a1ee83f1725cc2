"""How context parallelism combines with DDP, FSDP, and tensor and pipeline parallelism around a model."""
