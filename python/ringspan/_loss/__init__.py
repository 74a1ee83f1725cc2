"""Log-probs, entropy and policy losses on shards."""
