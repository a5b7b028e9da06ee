"""Parallel-aware layers. Each declares the sharding of its weights and owns its collectives."""
