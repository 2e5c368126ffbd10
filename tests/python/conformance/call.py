"""A case as the arguments of a call."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import foveal
from conformance.case import Case
from conformance.data import NORM_EPSILON
from conformance.memory import duplicates
from conformance.storage import Writes, slots
from foveal._api import _formats

_PLAIN_OPTIONS = "scale", "causal", "window", "softcap", "chunk", "sink_tokens", "batch_invariant", "precision"
_TENSOR_OPTIONS = "mask", "sinks", "logn", "positions", "position_offsets", "prefix_lengths", "out_scale", "gate"
_LENGTHS = "q_offsets", "kv_offsets", "q_lengths", "kv_lengths"
_IN_QS_DTYPE = ["q", "k", "v", "qkv", "q_bias", "k_bias", "v_bias", "k_cache", "v_cache", "k_second", "v_second"]
_IN_QS_DTYPE += ["cos", "sin"]


@dataclass(frozen=True)
class Call:
    case: Case
    tensors: dict[str, Tensor]
    query_rows: tuple[Tensor, ...]  # indexes `out` with the row of each query, in order
    writes: dict[str, Writes]  # by the name of the tensor

    def copy_to(self, device: str) -> "Call":
        return replace(self, tensors=dict(zip(self.tensors, duplicates(self.tensors.values(), device), strict=True)))

    def in_float64(self) -> "Call":
        """Inputs and caches of 8 bits stay as they are."""

        def widened(name: str, x: Tensor) -> Tensor:
            is_wide = name in _IN_QS_DTYPE and x.element_size() > 1
            return x.to(torch.float64, memory_format=torch.contiguous_format) if is_wide else x.clone()

        t = {name: widened(name, x) for name, x in self.tensors.items() if name not in ("out_scale", "block_scales")}
        t["out"] = torch.full((*t["out"].shape[:-1], self.case.v_dim), math.nan, dtype=torch.float64)
        return replace(self, case=replace(self.case, output=None), tensors=t)

    def outputs(self) -> dict[str, Tensor]:
        """By the rows of `out`: "out" itself, "lse" [..., H] and "block_scales" [..., H, Dv / 16]."""
        t = self.tensors
        outputs = {"out": t["out"]} | ({"lse": t["lse"].mT} if self.case.lse else {})
        if "block_scales" in t:
            outputs["block_scales"] = t["block_scales"].flatten()[self.block_scale_places()]
        return outputs

    def results(self) -> dict[str, Tensor]:
        """The outputs of each query, in order."""
        return {name: x[self.query_rows] for name, x in self.outputs().items()}

    def block_scale_places(self) -> Tensor:
        *rows, heads, _ = self.tensors["out"].shape
        blocks = self.case.v_dim // _formats.NVFP4_BLOCK
        return _formats.swizzled(math.prod(rows), heads * blocks)[0].reshape(*rows, heads, blocks)

    def run(self) -> None:
        if self.case.cache:
            foveal.cached_attention(*self._arguments(), **self._options())
        else:
            foveal.attention(*self._arguments(), **self._options())

    def explain(self) -> str:
        return foveal.explain(*self._arguments(), **self._options())

    @cached_property
    def cache(self) -> foveal.KVCache:
        case, t = self.case, self.tensors
        pools: dict[str, Any] = {name: t.get(name) for name in ("k_cache", "v_cache", "k_second", "v_second")}
        if case.latent:
            elements = case.v_dim // (2 if case.has_nvfp4_cache else 1)
            pools |= {f"v{name[1:]}": x[..., :elements] for name, x in t.items() if name in pools}
        if case.has_nvfp4_cache:
            pools |= {name: pools[name].view(torch.float4_e2m1fn_x2) for name in ("k_cache", "v_cache")}
        return foveal.KVCache(
            pools["k_cache"],
            pools["v_cache"],
            t["lengths"],
            page_table=t.get("page_table"),
            left_padding=t.get("left_padding"),
            lengths_include_new=case.lengths_include_new,
            v_page_table=t.get("v_page_table"),
            second_k=pools["k_second"],
            second_v=pools["v_second"],
            ring=self._ring(),
            position_shift=case.position_shift,
            beams=foveal.Beams(t["indirection"], t.get("prompt_lengths")) if case.beam_width else None,
            k_scale=t.get("k_scale"),
            v_scale=t.get("v_scale"),
            **{
                f"{half}_block_scales": t[f"{half}_blocks"].view(_formats.E4M3)
                for half in "kv"
                if f"{half}_blocks" in t
            },
        )

    def _ring(self) -> foveal.Ring | None:
        """It leaves to the defaults what they give."""
        case = self.case
        if not case.ring:
            return None
        size, start = case.ring
        return foveal.Ring(
            size=None if start + size == slots(case) else size, start=None if start == case.sink_tokens else start
        )

    def _arguments(self) -> list[Any]:
        case, t = self.case, self.tensors
        qkv = foveal.split_qkv(t["qkv"], case.heads, case.kv_heads) if case.fused else map(t.get, "qkv")
        return [*qkv, *([self.cache] if case.cache else [])]

    def _target(self) -> Any:
        t = self.tensors
        if self.case.output == "nvfp4":
            return t["out"].view(torch.float4_e2m1fn_x2), t["block_scales"].view(_formats.E4M3)
        return t["out"].view(_formats.E4M3) if self.case.output else t["out"]

    def _options(self) -> dict[str, Any]:
        case, t = self.case, self.tensors
        options: dict[str, Any] = {name: getattr(case, name) for name in _PLAIN_OPTIONS}
        options |= {name: t[name] for name in (*_TENSOR_OPTIONS, *_LENGTHS) if name in t}
        options |= {"return_lse": case.lse, "out": (self._target(), t["lse"]) if case.lse else self._target()}
        if case.has_e4m3_inputs:
            options["qkv_scales"] = t.get("q_scale"), t.get("k_scale"), t.get("v_scale")
        if case.bounds and case.rows != "dense":
            options["max_q_len"] = max(case.q_lens)
        if case.bounds and case.keys_are_ragged:
            options["max_kv_len"] = max(case.kv_lens)

        if case.qkv_bias:
            options["qkv_bias"] = t.get("q_bias"), t.get("k_bias"), t.get("v_bias")
        if case.qk_norm:
            options["qk_norm"] = foveal.QKNorm(
                t.get("q_norm"),
                t.get("k_norm"),
                epsilon=NORM_EPSILON,
                v=t.get("v_norm"),
                across_heads=case.across_heads,
            )
        if case.rope:
            options["rope"] = foveal.Rope(
                t.get("rope_table"),
                cos=t.get("cos"),
                sin=t.get("sin"),
                style=case.rope,
                first_channel=case.rope_first,
                axes=t.get("rope_axes"),
            )
        if case.block_sparse:
            options["block_sparse"] = foveal.BlockSparse(*case.block_sparse[:3], head_step=case.block_sparse[3])
        if case.block_map:
            options["block_map"] = foveal.BlockMap(t["block_map"], rows=case.block_map[0], keys=case.block_map[1])
        if case.key_list:
            rows, keys = case.key_list
            options["key_list"] = foveal.KeyList(t["entries"], rows=rows, keys=keys, counts=t.get("counts"))
        if case.bit_mask:
            options["bit_mask"] = foveal.BitMask(t["bits"], layout=case.bit_mask, first_rows=t.get("first_rows"))
        if case.tree:
            options["tree"] = foveal.Tree(t["tree"], t.get("depths"))
        if case.alibi:
            options["alibi"] = foveal.Alibi(t["slopes"], scaled=case.alibi_scaled, symmetric=case.alibi_symmetric)
        if case.relative_bias:
            options["relative_bias"] = foveal.RelativeBias(
                t["relative_bias"],
                max_distance=case.buckets[1] if case.buckets else 0,
                bidirectional=case.bidirectional,
            )
        return options
