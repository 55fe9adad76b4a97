"""Rules that choose a matrix product's tiles. They depend on the token count only through its next power of two."""

from typing import NamedTuple

from autodeploy.custom_ops.triton.launcher import Target, power_of_2


class Tiling(NamedTuple):
    tokens: int
    rows: int
    """Of the weight."""
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share one tile's depth."""
    prefetch: int = 0
    """128-byte lines of each row that are fetched while the kernel before still runs."""

    def within(self, target: Target, itemsize: int) -> "Tiling":
        """Shrunk until its stages fit in shared memory. Tensor cores take 16 bits; float32 needs smaller tiles."""
        tiling = self
        if itemsize == 4:
            tiling = Tiling(min(self.tokens, 64), min(self.rows, 64), 32, 4, 2, self.splits)
        while (tiling.tokens + tiling.rows) * tiling.depth * itemsize * tiling.stages > target.shared_memory - 8192:
            if tiling.rows > 128:
                tiling = tiling._replace(rows=128)
            else:
                tiling = tiling._replace(stages=3) if tiling.stages > 3 else tiling._replace(depth=tiling.depth // 2)
        return tiling


def dense_tiling(tokens: int, outputs: int, inputs: int, activated: bool, target: Target) -> Tiling | None:
    """None where cuBLAS is faster."""
    tokens = power_of_2(tokens)
    if tokens <= 64:
        return Tiling(max(tokens, 16), 32, 128, 4, 4)
    return Tiling(128, 128, 64, 8, 3) if activated else None


def grouped_tiling(pairs: int, experts: int, outputs: int, inputs: int) -> Tiling:
    per_expert = power_of_2(pairs) / experts
    if per_expert <= 8:
        return Tiling(16, 64, 128, 4, 4)
    if per_expert <= 32:
        return Tiling(64, 128, 64, 4, 4)
    return Tiling(128, 256, 64, 8, 4)
