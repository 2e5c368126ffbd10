"""The KV cache, as a set of views of the caller's memory."""

from foveal._arguments import Array
from foveal._frameworks import framework_of


class KVCache:
    """Strided pages, a page table and lengths. Update the tensors in place, or assign new ones on the same device.

    Args:
        k, v: [pages, page size, Hkv, D or Dv], with any strides.
        lengths: int32 [B], the tokens already stored. A call does not advance them, since a model's layers share them.
        page_table: int32 [B, pages per sequence]. Without it the cache is linear: sequence b owns page b.
        left_padding: int32 [B], the slots before a sequence's first token. `lengths` count them.
        lengths_include_new: whether `lengths` already count the tokens of the call.

    Calls on one KVCache must not overlap on different streams. Several may view the same memory.
    """

    def __init__(
        self,
        k: Array,
        v: Array,
        lengths: Array,
        *,
        page_table: Array | None = None,
        left_padding: Array | None = None,
        lengths_include_new: bool = False,
    ) -> None:
        self.k = k
        self.v = v
        self.lengths = lengths
        self.page_table = page_table
        self.left_padding = left_padding
        self.lengths_include_new = lengths_include_new
        self._state = framework_of(k, "k").new_state(k)

    @property
    def status(self) -> Array:
        """An int32 scalar on the cache's device, with a bit for each kind of bad value that a GPU has met.

        1 is a length, an offset or a left padding, 2 a page id, and 4 a position past the RoPE table. The affected rows
        of the result are NaN. The bits stay until `status.zero_()`. On the CPU a bad value raises ValueError instead.
        """
        return self._state[0, ...]
