"""What the backend tells vLLM that it can do. vLLM refuses the rest by name, when it builds a layer."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from foveal.vllm._builder import Builder
from foveal.vllm._layer import FP8_CACHES, Impl
from foveal.vllm._mla_builder import MlaBuilder
from foveal.vllm._mla_layer import MlaImpl
from foveal.vllm._nvfp4 import NVFP4, Nvfp4Spec

_MAX_HEAD_SIZE = 576


class _Common(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must name a member of vLLM's enum

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # any size works, but vLLM would give hybrid models odd ones, which are slower

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(current_platform.is_cpu() or (current_platform.is_cuda() and capability.major >= 8))

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return not current_platform.is_cpu()  # which repacks the pages that arrive for its own kernel

    @classmethod
    def supports_dcp(cls) -> bool:
        return not current_platform.is_cpu()  # whose runner does not shard the cache

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache under a {dtype} model not supported; use --kv-cache-dtype auto or fp8"
        return None


class Backend(_Common):
    # With prefix caching a request reads pages that another fills in the same step, so the write must come first.
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar = [*_Common.supported_kv_cache_dtypes, NVFP4]

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return Nvfp4Spec.of(spec) if spec.kv_quant_mode.is_nvfp4 and spec.state_content_bytes is None else spec

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _MAX_HEAD_SIZE

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class MlaBackend(_Common, MLACommonBackend):
    # vLLM itself reads an MLA cache to expand it for a prompt, and takes any FP8 for E4M3.
    supported_kv_cache_dtypes: ClassVar = [x for x in _Common.supported_kv_cache_dtypes if x != "fp8_e5m2"]

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder
