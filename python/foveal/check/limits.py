"""How far rounding alone can take a kernel from the exact result.

The limits suit a kernel that computes in float32, and rounds the transformed inputs, the weights and the output to the
case's dtype. That makes them much tighter than the contract, whose yardstick rounds its scores too.
"""

import math

import torch
from torch import Tensor

from foveal.check.data import Data
from foveal.check.plain import Inputs, Plain, dots, inputs_of, weighted

EPS32 = torch.finfo(torch.float32).eps
LONGEST_TILE = 256


def row_limits(data: Data, exact: Plain) -> tuple[Tensor, Tensor]:
    """Bounds on the L2 error of each row of the output, and on the error of its LSE. Both are [B, Sq, H]."""
    case, dtype = data.case, data.q.dtype
    rounded = inputs_of(data, torch.float64, lambda x: x.to(dtype).double()) if case.transforms else exact.inputs
    variance = _logit_limits(data, exact, rounded).square()

    def row_noise(weights: Tensor) -> Tensor:
        return (weights * variance).sum(-1).sqrt().transpose(1, 2) + EPS32 * (8 + math.sqrt(case.kv_extent))

    # A wrong logit changes the output in proportion, however little weight a sink leaves to the keys.
    among_keys = exact.scores.softmax(-1).nan_to_num(0) if case.sinks else exact.weights
    # The length that the output has when the values do not cancel by luck.
    spread = weighted(exact.weights.square(), exact.inputs.v.square().sum(-1, keepdim=True))[..., 0].sqrt()
    out_limit = (exact.out.norm(dim=-1) + spread) * (torch.finfo(dtype).eps + row_noise(among_keys))
    if case.transforms:
        out_limit += weighted(exact.weights, exact.inputs.v - rounded.v).norm(dim=-1)
    return out_limit, row_noise(exact.weights) + EPS32 * (64 + 4 * exact.lse.abs())


def _logit_limits(data: Data, exact: Plain, rounded: Inputs) -> Tensor:
    case, scale = data.case, abs(data.case.effective_scale)
    q2, k2 = exact.inputs.q.square(), exact.inputs.k.square()
    size = scale * dots(q2, k2).sqrt() + exact.logits.abs() + (case.softcap or 0)
    noise = EPS32 * (4 + 2 * math.sqrt(case.dim)) * size
    if case.transforms:
        dq2, dk2 = (exact.inputs.q - rounded.q).square(), (exact.inputs.k - rounded.k).square()
        noise += 5 * scale * (dots(dq2, k2) + dots(q2, dk2)).sqrt()  # five standard deviations
    if case.softcap and data.q.element_size() == 2:
        noise += 2**-11 * exact.logits.abs()  # a GPU's tanh instruction
    for bias in exact.biases:
        size = bias.double().abs()
        noise += torch.where(size < 1e30, EPS32 * size, 0)  # a larger one swallows the score in float64 as well
    if data.slopes is not None:
        noise += EPS32 * LONGEST_TILE * data.slopes[:, :, None, None]  # ALiBi may be counted from a tile's first key
    return noise


def stored_limits(data: Data, half: str, expected: Tensor) -> Tensor:
    """Bounds on the error of each element of new rows of "k" or "v": they are computed in float32, and rounded once."""
    case, dtype = data.case, data.q.dtype
    normed, rotated = half in case.qk_norm, half == "k" and bool(case.rope) and not case.position_shift
    if not (half in case.qkv_bias or normed or rotated):
        return torch.zeros_like(expected)
    in_float32 = (8 if normed else 2) * EPS32 * expected.abs().amax(-1, keepdim=True)
    return torch.finfo(dtype).eps / 2 * expected.abs() + in_float32 + smallest_step(dtype)


def smallest_step(dtype: torch.dtype) -> float:
    """Kernels may flush what is subnormal in float32."""
    info = torch.finfo(dtype)
    return max(info.tiny * info.eps, 1e-36)
