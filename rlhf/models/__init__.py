"""Model families, loading, LoRA and kernels: how a network runs on packed tokens, independent of rewards and losses."""
