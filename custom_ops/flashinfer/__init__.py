"""Paged attention through FlashInfer, on the same cache. Our kernel still normalises, rotates and appends."""

from autodeploy.custom_ops.flashinfer.kinds import Kind, are_built, is_proven_release, unsupported
from autodeploy.custom_ops.flashinfer.planner import Planner, Sizes

__all__ = ["Kind", "Planner", "Sizes", "are_built", "is_proven_release", "unsupported"]
