"""Rotary embeddings and logn. Every scaling is only a table, so the kernels know none of them."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from foveal import _core
from foveal._arguments import Array, check_positive
from foveal._frameworks import framework_of, on_device
from foveal._rope_config import RopeConfig

Style: TypeAlias = Literal["neox", "gptj"]


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates R channels of each query and key, by the token's position.

    Args:
        table: float32 [positions, R / 2, 2], the cosine and the sine of each pair's angle; with a leading axis B, each
            sequence has its own. A table on the host is copied to a GPU when it is first used there; that call
            synchronises, so it cannot be captured in a graph.
        style: pair i is channels i and i + R / 2 in "neox", and channels 2 i and 2 i + 1 in "gptj".
        first_channel: the first of the R.
        axes: int32 [R / 2], for M-RoPE and vision: which of a token's several `positions` turns each pair.
    """

    table: Array
    _: KW_ONLY
    style: Style = "neox"
    first_channel: int = 0
    axes: Array | None = None
    _copies: dict[Any, Array] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        framework_of(self.table, "table")
        if self.style not in ("neox", "gptj"):
            raise ValueError(f"style is {self.style!r}; use 'neox' or 'gptj'")

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        positions: int | None = None,
        length: int | None = None,
        layer_type: str | None = None,
        style: Style | None = None,
        device: Any = None,
    ) -> "Rope":
        """Builds the RoPE of a transformers model, with default, linear, dynamic, llama3, yarn or longrope scaling.

        It also takes `first_channel` from a model with latent attention, and `axes` from one with M-RoPE.

        Args:
            config: a transformers config, or the contents of a config.json.
            positions: the rows of the table; `max_position_embeddings` by default.
            length: of the sequence, on which dynamic and longrope scaling depend; `positions` by default.
            layer_type: which layers' table, if the model has one for each type, such as "sliding_attention".
            style: few configs record it, and it is "neox" for the others. Cohere and GLM need "gptj".
            device: a torch device for the table.
        """
        settings = RopeConfig(config, layer_type)
        scaling, axes = settings.scaling(), settings.axes()
        positions = settings.max_length() if positions is None else positions
        check_positive("positions", positions)
        table = np.empty((positions, settings.pairs(), 2), np.float32)
        _core.fill_rope_table(table, settings.theta(), scaling, length)
        return cls(
            on_device(table, device),
            style=style or ("gptj" if settings.interleaves_pairs() else "neox"),
            first_channel=settings.get("qk_nope_head_dim", 0),
            axes=None if axes is None else on_device(np.array(axes, np.int32), device),
        )


def logn_table(positions: int, trained_length: int, *, device: Any = None) -> Array:
    """The usual value of `logn`: max(1, ln(p + 1) / ln(trained_length)) for each position p, on a torch device."""
    check_positive("positions", positions)
    table = np.empty(positions, np.float32)
    _core.fill_logn_table(table, trained_length)
    return on_device(table, device)
