"""Random quantised matrices, whose products with unit normal tokens are about as large as those."""

import torch

from autodeploy.custom_ops.quantised import QuantisedMatrix, to_fp8

FORMS = {
    "fp8": ("fp8", None),
    "fp8_blocks": ("fp8", 128),
    "int4": ("int4", 128),
    "int4_rows": ("int4", None),
    "int4_zeros_reordered": ("int4", 48),
    "mxfp4": ("mxfp4", 32),
}


def random_matrix(form, *shape, device="cpu", exact=False):
    """With `exact`, scales are powers of two, so that 16-bit floats hold every value."""
    (kind, group), (*rows, inputs) = FORMS[form], shape
    by_group = (*rows, -(-inputs // (group := group or inputs)))

    def integers(low, high, shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    scales = (0.5 + torch.rand(by_group, device=device)) * inputs**-0.5
    scales = scales.log2().round().exp2() if exact else scales
    if kind == "fp8":
        return QuantisedMatrix(kind, to_fp8(torch.randn(shape, device=device))[0], scales / 128, group)
    codes = integers(0, 256, (*rows, inputs // 2))
    if kind == "mxfp4":
        return QuantisedMatrix(kind, codes, (127 + (scales / 3).log2()).round().byte(), group)
    extras = (
        (integers(6, 10, by_group), torch.rand(*rows[:-1], inputs, device=device).argsort()) if "zeros" in form else ()
    )
    return QuantisedMatrix(kind, codes, (scales / 4).half(), group, *extras)
