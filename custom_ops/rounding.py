"""The op that marks a weight for quantising."""

from torch import Tensor

from autodeploy.custom_ops.quantised import to_fp8
from autodeploy.custom_ops.registry import define_op, like_first


@define_op(like_first)
def round_to_fp8(weight: Tensor) -> Tensor:
    """The nearest values that FP8 holds, with a scale for each row. An engine keeps the codes in place of them."""
    codes, scales = to_fp8(weight)
    return (codes.float() * scales).to(weight.dtype)
