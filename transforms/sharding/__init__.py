"""Sharding. The `shard_` passes only write a plan, in `gm.meta["sharding"]`; `apply_sharding` makes a rank's graph."""
