"""How far rounding alone can take a kernel from the exact result.

The limits suit a kernel that computes in float32, and rounds the transformed inputs, the weights and the output to the
case's dtype. That makes them much tighter than the contract, whose plain PyTorch rounds its scores too.
An output of 8 or 4 bits needs no limit of its own: judge.py takes the best result that would round to it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.codes import decode
from conformance.data import Data
from conformance.plain import Inputs, Plain, inputs_of
from foveal._tools.oracle import dots, weighted

EPS32 = torch.finfo(torch.float32).eps
LONGEST_TILE = 256
SIGMAS = 5

# Root mean squares of relative errors. E4M3's steps are 1/8 to 1/16 of a value. A weight's code is linear in its score,
# which adds the gap between 1 + x and 2^x to steps of 1/8 in log2.
E4M3_NOISE, WEIGHT_NOISE = 0.027, 0.032


@dataclass(frozen=True)
class Limits:
    """Each is [B, Sq, H]."""

    out: Tensor  # of the L2 error of a row
    lse: Tensor
    of_ties: Tensor  # the part of `out` that comes from appended values so near a rounding tie that two codes are right


def row_limits(data: Data, exact: Plain, eight_bit_products: bool) -> Limits:
    case, dtype = data.case, data.q.dtype
    rounds = case.transforms or case.stored
    rounded = inputs_of(data, torch.float64, lambda x: x.to(dtype).double()) if rounds else exact.inputs
    noise = _logit_limits(data, exact, rounded)
    if eight_bit_products:
        noise += SIGMAS * _product_noise(data, exact.inputs)
    variance = noise.clamp_(max=200).expm1_().square_()  # a weight is the exponential of its logit

    def row_noise(weights: Tensor) -> Tensor:
        return (weights * variance).sum(-1).sqrt().transpose(1, 2) + EPS32 * (8 + math.sqrt(case.kv_extent))

    # A wrong logit changes the output in proportion, however little weight a sink leaves to the keys.
    among_keys = exact.scores.softmax(-1).nan_to_num(0) if case.sinks else exact.weights
    # The length that the output has when the values do not cancel by luck.
    spread = weighted(exact.weights.square(), exact.inputs.v.square().sum(-1, keepdim=True))[..., 0].sqrt()
    length, lse = exact.ungated.norm(dim=-1), row_noise(exact.weights) + EPS32 * (64 + 4 * exact.lse.abs())
    out = (length + spread) * (torch.finfo(dtype).eps + row_noise(among_keys))
    if eight_bit_products:
        in_pv = SIGMAS * math.hypot(WEIGHT_NOISE, E4M3_NOISE)
        out = length.hypot(spread) * (row_noise(among_keys).square() + in_pv**2).sqrt()
        largest = (exact.inputs.v * ~data.is_padding).abs().amax(1, keepdim=True).norm(dim=-1, keepdim=True)
        out += weighted(exact.weights, largest.expand_as(data.is_padding))[..., 0] * 2**-10 / 448  # subnormal codes
        lse += 3 * WEIGHT_NOISE  # half a step and the whole gap
    if rounds:
        out += weighted(exact.weights, exact.inputs.v - rounded.v).norm(dim=-1)

    of_ties = torch.zeros_like(out)
    if case.stored and case.appends and case.transforms:
        of_k, of_v = (_tie_distance(data, exact.inputs, half) for half in ("k", "k" if case.latent else "v"))
        of_logits = abs(case.effective_scale) * dots(exact.inputs.q.norm(dim=-1, keepdim=True), of_k)
        of_weights = exact.weights * of_logits.clamp(max=200).expm1()
        of_sum = of_weights.sum(-1).transpose(1, 2)
        of_ties = weighted(of_weights, exact.inputs.v.norm(dim=-1, keepdim=True)) + weighted(exact.weights, of_v)
        of_ties, lse = of_ties[..., 0] + of_sum * length, lse + of_sum
    if exact.gate is not None:  # no channel's error shrinks by less than this
        out, of_ties = out * exact.gate.amax(-1), of_ties * exact.gate.amax(-1)
    return Limits(out + of_ties, lse, of_ties)


def _product_noise(data: Data, inputs: Inputs) -> Tensor:
    """The standard deviation of each logit. Every mode may have INT8's steps, which a GPU with no FP8 takes."""
    case, q, k = data.case, inputs.q, inputs.k
    counts = data.geometry.is_key[:, :, None, None] & ~data.is_padding

    def mean(x: Tensor) -> Tensor:
        return (x * counts).sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp(min=1)

    k2 = (k if case.has_e4m3_inputs else k - mean(k)).square() * counts
    dq2 = q.square().amax(-1, keepdim=True).expand_as(q) / 127**2 / 12
    dk2 = k2.amax((1, 3), keepdim=True).expand_as(k) / 127**2 / 12
    k2 = k2 + mean((k - mean(k)).square())  # a backend leaves keys that no query sees out of its mean
    if case.precision == "fp8" and not case.has_e4m3_inputs:
        dq2, dk2 = dq2 + E4M3_NOISE**2 * q.square(), dk2 + E4M3_NOISE**2 * k2
    return abs(case.effective_scale) * (dots(dq2, k2) + dots(q.square(), dk2)).sqrt()


def _logit_limits(data: Data, exact: Plain, rounded: Inputs) -> Tensor:
    case, scale = data.case, abs(data.case.effective_scale)
    q2, k2 = exact.inputs.q.square(), exact.inputs.k.square()
    size = scale * dots(q2, k2).sqrt() + exact.logits.abs() + (case.softcap or 0)
    noise = EPS32 * (4 + 2 * math.sqrt(case.dim)) * size
    if rounded is not exact.inputs:
        dq2, dk2 = (exact.inputs.q - rounded.q).square(), (exact.inputs.k - rounded.k).square()
        noise += SIGMAS * scale * (dots(dq2, k2) + dots(q2, dk2)).sqrt()
    if case.softcap and data.q.element_size() == 2:
        noise += 2**-11 * exact.logits.abs()  # the documented error of a GPU's tanh instruction
    for bias in exact.biases:
        size = bias.double().abs()
        noise += torch.where(size < 1e30, EPS32 * size, 0)  # a larger one swallows the score in float64 as well
    if data.slopes is not None:
        noise += EPS32 * LONGEST_TILE * data.slopes[:, :, None, None]  # ALiBi may be counted from a tile's first key
    return noise


def stored_range(data: Data, exact: Inputs, half: str) -> tuple[Tensor, Tensor]:
    """The least and the most that an append may store of "k" or "v", which it computes in float32 and rounds once."""
    case, dtype, x = data.case, data.q.dtype, exact.to_store[half]
    normed, rotated = half in case.qk_norm, half == "k" and bool(case.rope) and not case.position_shift
    error = torch.zeros_like(x)
    if half in case.qkv_bias or normed or rotated:
        error += (8 if normed else 2) * EPS32 * x.abs().amax(-1, keepdim=True)
        error += 0 if case.stored else torch.finfo(dtype).eps / 2 * x.abs() + smallest_step(dtype)
    if not case.stored:
        return x - error, x + error
    # These may have different block scales, so the exact result need not lie between the other two.
    codes = torch.stack([data.codes(half, each) for each in (x - error, x, x + error)])
    return codes.amin(0), codes.amax(0)


def _tie_distance(data: Data, exact: Inputs, half: str) -> Tensor:
    """[B, Sk, Hkv, 1]: how far apart the right results of an append to an 8-bit cache are. It is 0 for most tokens."""
    least, most = stored_range(data, exact, half)
    apart = decode(most - least, getattr(data, f"{half}_scale")) * data.geometry.is_new[:, :, None, None]
    length: Tensor = apart.norm(dim=-1, keepdim=True)
    return length


def smallest_step(dtype: torch.dtype) -> float:
    """Kernels may flush what is subnormal in float32."""
    info = torch.finfo(dtype)
    return max(info.tiny * info.eps, 1e-36)
