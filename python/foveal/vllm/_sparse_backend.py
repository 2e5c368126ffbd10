"""The backend of sparse MLA. It stands apart so that other models do not import vLLM's indexer."""

from typing import ClassVar

from foveal.vllm._backend import MlaBackend
from foveal.vllm._latents import RECORDS
from foveal.vllm._sparse_builder import SparseBuilder
from foveal.vllm._sparse_layer import SparseImpl


class SparseMlaBackend(MlaBackend):
    # DeepSeek V3.2's own kernel writes the cache, and it too takes any plain FP8 for E4M3.
    supported_kv_cache_dtypes: ClassVar = [*MlaBackend.supported_kv_cache_dtypes, RECORDS]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_dcp(cls) -> bool:
        return False  # the indexer lists the keys of all ranks

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False  # the indexer never looks ahead
