"""Foveal as an attention backend of TensorRT-LLM's VisualGen. Only `register` needs TensorRT-LLM."""

from enum import Enum
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from foveal._api._attention import Precision, attention, explain
from foveal._api._options import Sol, check_sparsity
from foveal._runtime._releases import check_release

__all__ = ["FovealAttention", "register"]

_KEYS_OF_A_SCALE = 16  # in Foveal's INT8

_OTHER_ALGORITHMS = "sparse_attention_config", "sparse_params", "sage_attention_config"
_CHANGING_THE_RESULT = "seqlens", "mask", "bias", "window", "causal", "scale", "softcap", "sink"  # parts of keywords


class _Layout(str, Enum):
    """Compares equal to VisualGen's own."""

    NHD = "NHD"


class FovealAttention:
    """Attention with no cache, on [B, S, H, D].

    As VisualGen asks, keywords meant for other backends are ignored, unless they would change the result.

    Args:
        dtype: of the computation. Inputs of another are converted, and the result is converted back.
        precision: as in `foveal.attention`. VisualGen passes a `quant_attention_config` in its place.
        sparsity: as in `foveal.attention`, for the calls that are self-attention and not causal.
        device: where it will run, to be checked now. By default the current GPU, or with none the CPU.
    """

    def __init__(
        self,
        layer_idx: int = 0,
        num_heads: int = 8,
        head_dim: int = 64,
        num_kv_heads: int | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision | None = None,
        sparsity: Sol | None = None,
        quant_attention_config: Any = None,
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        for name in _OTHER_ALGORITHMS:
            if kwargs.get(name) is not None:
                raise ValueError(f"{name} is {kwargs[name]!r}; Foveal does not have that algorithm, so pass None")
        _refuse_changes(kwargs)
        if quant_attention_config is not None:
            if precision is not None:
                raise ValueError(f"precision is {precision!r}, and there is a quant_attention_config; pass only one")
            precision = _precision_of(quant_attention_config)
        self.layer_idx, self.dtype, self.precision, self.sparsity = layer_idx, dtype, precision, sparsity
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads or num_heads, head_dim
        self._check_on(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))

    def _check_on(self, device: torch.device) -> None:
        if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
            raise ValueError(f"device is {device}; use the CPU, or a CUDA device that torch can find")
        if self.dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"dtype is {self.dtype}; use float16, bfloat16 or float32, and for 8 bits a precision")
        sizes = f"num_heads is {self.num_heads}, num_kv_heads {self.num_kv_heads} and head_dim {self.head_dim}"
        if min(self.num_heads, self.num_kv_heads, self.head_dim) < 1:
            raise ValueError(f"{sizes}; each must be at least 1")
        q, k = (
            torch.zeros(1, 1, heads, self.head_dim, dtype=self.dtype or torch.bfloat16, device=device)
            for heads in (self.num_heads, self.num_kv_heads)
        )
        try:
            explain(q, k, k, precision=self.precision, sparsity=self.sparsity)
        except ValueError as error:
            raise ValueError(f"{sizes}, on {device}: {error}") from None

    @property
    def preferred_layout(self) -> str:
        return _Layout.NHD

    @classmethod
    def support_fused_qkv(cls) -> bool:
        """True would make Ulysses stack q, k and v, which differ in shape in cross attention and with GQA."""
        return False

    @classmethod
    def support_lse(cls) -> bool:
        return True

    @classmethod
    def support_key_padding_mask(cls) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward(*args, **kwargs)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        attention_mask: Any = None,
        key_padding_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Without k and v, q is [B, S, 3, H, D].

        Args:
            attention_mask: None, FULL or CAUSAL, which lines up the first query with the first key as SDPA does.
            key_padding_mask: bool [B, Sk]. True keeps a key.
        """
        _refuse_changes(kwargs)
        out: Tensor = self._attend(q, k, v, attention_mask, key_padding_mask, return_lse=False)
        return out.to(q.dtype)

    def forward_with_lse(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        attention_mask: Any = None,
        key_padding_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """As `forward`, but also returns the natural log-sum-exp, as float32 [B, H, S]."""
        _refuse_changes(kwargs)
        if self.sparsity is not None:
            raise ValueError("sparsity needs the whole sequence, and an LSE is for a part of it; use Ulysses alone")
        out, lse = self._attend(q, k, v, attention_mask, key_padding_mask, return_lse=True)
        return out.to(q.dtype), lse

    def _attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, kind: Any, keep: Tensor | None, return_lse: bool
    ) -> Any:
        if k is None and v is None and q.ndim == 5 and q.shape[2] == 3:
            q, k, v = q.unbind(2)
        if k is None or v is None or q.ndim != 4 or q.shape[3] != self.head_dim:
            raise ValueError(
                f"q has shape {list(q.shape)}; pass [B, S, H, {self.head_dim}] with k and v, "
                f"or [B, S, 3, H, {self.head_dim}] with neither"
            )
        if keep is not None and keep.dtype != torch.bool:
            raise TypeError(f"key_padding_mask has dtype {keep.dtype}; it must be bool, with True for a valid key")
        if keep is not None and keep.shape != k.shape[:2]:
            raise ValueError(f"key_padding_mask has shape {list(keep.shape)}; it must be [B, Sk] = {list(k.shape[:2])}")
        if self.dtype is not None:
            q, k, v = q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)
        is_causal = _is_causal(kind)
        return attention(
            q,
            k,
            v,
            causal="top_left" if is_causal else False,
            mask=None if keep is None else keep[:, None, None],
            precision=self.precision,
            sparsity=None if is_causal or q.shape[1] != k.shape[1] else self.sparsity,
            return_lse=return_lse,
        )


def _refuse_changes(ignored: dict[str, Any]) -> None:
    for name, value in ignored.items():
        if value is not None and value is not False and any(part in name for part in _CHANGING_THE_RESULT):
            raise ValueError(f"{name} is given, and this backend has no such option; call foveal.attention for it")


def _is_causal(attention_mask: Any) -> bool:
    name = attention_mask.value if isinstance(attention_mask, Enum) else attention_mask
    if name is not None and not (isinstance(name, str) and name.lower() in ("full", "causal")):
        raise ValueError(f"attention_mask is {attention_mask!r}; use None, FULL or CAUSAL, and a key_padding_mask")
    return name is not None and name.lower() == "causal"


def _precision_of(config: Any) -> Precision | None:
    """The fastest that rounds no more coarsely than the recipe. A block size of 0 is the whole tensor."""
    if (
        config.qk_dtype not in ("bf16", "int8", "fp8")
        or config.v_dtype != "fp8"
        or getattr(config, "deco_attention", 0)
    ):
        raise ValueError(
            f"quant_attention_config is {config!r}; use a qk_dtype of 'bf16', 'int8' or 'fp8', a v_dtype of 'fp8', "
            "and no DeCo"
        )
    if config.qk_dtype == "fp8":  # each number has its own exponent, so the size of a block hardly matters
        return "fp8"
    return None if config.qk_dtype == "bf16" or 0 < config.k_block_size < _KEYS_OF_A_SCALE else "8bit"


def register(*, precision: Precision | None = None, sparsity: Sol | None = None, dense_layers: int = 0) -> None:
    """Makes every attention layer that VisualGen builds afterwards in this process a `FovealAttention`.

    Args:
        precision: of the layers that have no `quant_attention_config`.
        sparsity: of self-attention, but for the layers whose `layer_idx` is below `dense_layers`.
    """
    check_release("VisualGen", import_module("tensorrt_llm").__version__, may_be_later=True)
    check_sparsity(sparsity, dense_layers=dense_layers)
    FovealAttention(precision=precision, sparsity=sparsity, device="cpu")  # refuses bad ones now
    package = "tensorrt_llm._torch.visual_gen.attention_backend"
    base: Any = import_module(f"{package}.interface").AttentionBackend

    class Backend(FovealAttention, base):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            has_recipe = options.get("quant_attention_config") is not None
            super().__init__(*args, **options, precision=None if has_recipe else precision)
            self.sparsity = sparsity if self.layer_idx >= dense_layers else None

    # VisualGen's list of backends is closed, so its lookup is replaced.
    utils: Any = import_module(f"{package}.utils")
    utils.get_visual_gen_attention_backend = lambda *_, **__: Backend
