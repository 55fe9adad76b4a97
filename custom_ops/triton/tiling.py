"""Rules that choose a matrix product's tiles. They depend on the token count only through its next power of two."""

from typing import NamedTuple

from autodeploy.custom_ops.triton.launcher import Target, cdiv, power_of_2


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
    swap: bool = False
    """Make the weight the left operand, whose 64 rows let Hopper use its wide instructions for few tokens."""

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
    """None where cuBLAS is faster. Few tokens are bound by reading the weight, so every multiprocessor needs a part."""
    tokens = max(power_of_2(tokens), 16)
    if tokens > 64:
        wide = activated and tokens == 128 and outputs >= 96 * target.multiprocessors
        return Tiling(128, 128, 64, 8, 6, prefetch=8) if wide else None

    units = target.multiprocessors
    if tokens <= 32 and outputs > 1024 and target.capability == 90:
        tiles = cdiv(outputs, 64)
        splits = _splits(tiles, outputs, inputs, units) if 2.8 * tiles < units and inputs > outputs else 1
        return Tiling(tokens, 64, 128, 4, 4 if units < tiles <= 2 * units else 8, splits, 8, swap=True)

    # Programs that are left over from a full wave run almost alone, so the stages decide how many fit in one.
    tokens = 16 if tokens == 16 else 64
    if outputs > 32 * units:
        depth, stages = {2: (128, 3), 3: (64, 4), 4: (128, 3)}.get(cdiv(outputs, 64 * units), (128, 6))
        return Tiling(tokens, 64, depth, 4, stages, 1, 8)
    tiles = cdiv(outputs, 32)
    if units < 2 * tiles and 3 * tiles <= 2 * units and inputs >= max(2 * outputs, 4096):
        return Tiling(tokens, 32, 128, 4, 4, 3, 8)
    return Tiling(tokens, 32, 128, 4, 8 if inputs >= 4096 else 5, _splits(tiles, outputs, inputs, units), 8)


def fp8_tiling(tokens: int, outputs: int, inputs: int, target: Target) -> Tiling:
    """For FP8 tokens and weights: the smallest tiles that make one wave."""
    tokens, units = max(power_of_2(tokens), 16), target.multiprocessors
    if tokens > 64:
        for tiling in (Tiling(64, 64, 256, 4, 6, 1, 8), Tiling(64, 128, 256, 4, 4, 1, 8)):
            if tokens // 64 * cdiv(outputs, tiling.rows) <= units:
                return tiling
        return Tiling(128, 128, 128, 8, 6, 1, 8)
    if outputs > 64 * units:
        return Tiling(tokens, 64, 256, 4, 3 if tokens == 64 else 4, 1, 8, swap=True)
    if outputs > 32 * units or (tokens == 16 and inputs <= 4 * outputs and outputs > 16 * units):
        return Tiling(tokens, 64, 256, 4, 4 if tokens == 64 else 7, 1, 8, swap=True)
    return Tiling(64, 32, 256, 4, 6, 2 if outputs <= 16 * units and inputs >= 4096 else 1, 8)


def unpacking_tiling(tokens: int, outputs: int, inputs: int, target: Target) -> Tiling | None:
    """For a quantised weight that each program unpacks for itself. None where it is faster to do that once."""
    if tokens > 128:
        return None
    tokens = max(power_of_2(tokens), 16)
    rows = 128 if tokens <= 32 or (tokens == 64 and outputs > 32 * target.multiprocessors) else 64
    splits = min(_splits(cdiv(outputs, rows), 0, inputs, 2 * target.multiprocessors), 4)
    return Tiling(tokens, rows, 64 if tokens == 128 else 128, 4, 3 if tokens == 32 else 4, splits, 4)


def _splits(tiles: int, outputs: int, inputs: int, multiprocessors: int) -> int:
    splits = 1
    while tiles * splits * 2 <= multiprocessors and inputs >= max(splits * 1024, outputs):
        splits *= 2
    return splits


def grouped_tiling(pairs: int, experts: int) -> Tiling:
    """A tile should hold all of an expert's tokens, while that saves reading its weight twice."""
    most_per_expert = power_of_2(pairs) / experts
    if most_per_expert <= 8:
        return Tiling(16, 64, 128, 4, 4)
    if most_per_expert <= 16:
        return Tiling(32, 64, 128, 4, 3)
    return Tiling(64, 128, 64, 4, 4) if most_per_expert <= 64 else Tiling(128, 256, 64, 8, 4)
