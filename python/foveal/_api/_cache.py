"""The KV cache, as a set of views of the caller's memory."""

from dataclasses import KW_ONLY, dataclass

from foveal._runtime._arguments import Array, Scale
from foveal._runtime._frameworks import framework_of


@dataclass(frozen=True, kw_only=True)
class Ring:
    """Makes a cache cyclic: the token at position j, past the s sink tokens, lies in slot start + (j - s) % size.

    Args:
        size: every slot from `start` on, by default.
        start: s by default.
    """

    size: int | None = None
    start: int | None = None


@dataclass(frozen=True, eq=False)
class Beams:
    """Beam search with no copying of the cache. Sequence b * width + w is beam w of request b.

    Args:
        indirection: int32 [B / width, width, slots]: the beam that holds each stored token of a beam.
        prompt_lengths: int32 [B]: this many first tokens are held by beam 0.
    """

    indirection: Array
    prompt_lengths: Array | None = None


@dataclass(eq=False, repr=False)
class KVCache:
    """Strided pages, a page table and lengths. Update the tensors in place, or assign new ones on the same device.

    Args:
        k, v: [pages, page size, Hkv, D or Dv], with any strides. In a latent cache (MLA) v is `k[..., :Dv]`, and calls
            pass None for their own v.
        lengths: int32 [B], the tokens already stored. A call does not advance them, since a model's layers share them.
            Only `write_cache` does without.
        page_table: int32 [B, pages per sequence]. Without it the cache is linear: sequence b owns page b.
        left_padding: int32 [B], the slots before a sequence's first token. `lengths` count them.
        lengths_include_new: whether `lengths` already count the tokens of the call.
        v_page_table: V's own table, shaped like `page_table`.
        second_k, second_v: a second pool, laid out like k and v, for the pages whose id has bit 31 set.
        ring: makes the cache cyclic.
        position_shift: keys are stored unrotated, and a key's position is its rank among those seen (StreamingLLM).
        beams: which beam holds each stored token.
        k_scale, v_scale: if k and v have 8 bits or fewer, a stored value stands for itself times its scale, which is
            positive: a number, or float32 [1] or [Hkv]. A latent cache has only `k_scale`.
        k_block_scales, v_block_scales: for NVFP4, whose k and v are float4_e2m1fn_x2 with half as many elements:
            float8_e4m3fn [pages, page size, Hkv, D / 16 or Dv / 16]. A latent cache has only the first.

    DeepSeek's records are a k of [pages, page size, 1, 656 or 584] bytes, with `k[..., :512]` for v.

    Several may view the same memory.
    """

    k: Array
    v: Array
    lengths: Array = None
    _: KW_ONLY
    page_table: Array | None = None
    left_padding: Array | None = None
    lengths_include_new: bool = False
    v_page_table: Array | None = None
    second_k: Array | None = None
    second_v: Array | None = None
    ring: Ring | None = None
    position_shift: bool = False
    beams: Beams | None = None
    k_scale: Scale | None = None
    v_scale: Scale | None = None
    k_block_scales: Array | None = None
    v_block_scales: Array | None = None

    def __post_init__(self) -> None:
        framework = framework_of(self.k, "k")
        self._status = framework.new_status(self.k)
        self.k_scale = framework.as_scale(self.k_scale, self.k)
        self.v_scale = framework.as_scale(self.v_scale, self.k)

    @property
    def status(self) -> Array:
        """An int32 scalar on the cache's device, with a bit for each kind of bad value that a GPU has met.

        1 is a length, an offset or a left padding, 2 a page id, 4 a position, 8 a beam, 16 a scale and 32 an entry of
        a key list. The affected rows of the result are NaN. The bits stay until `status.zero_()`. On the CPU a bad
        value raises ValueError.
        """
        return self._status[0, ...]


class CacheOfOneCall(KVCache):
    """For adapters, whose callers keep no KVCache. It allocates nothing, and faults go to `foveal.status`."""

    def __post_init__(self) -> None:
        self._status = None
