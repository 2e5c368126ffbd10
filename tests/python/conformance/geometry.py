"""Where the tokens of a case stand, and which keys lie within a query's reach. All of it follows from lengths."""

import torch
from torch import Tensor

from conformance.case import Case


class Geometry:
    """An index counts from the start of a sequence, and a position from the end of its left padding."""

    def __init__(self, case: Case, device: torch.device | str = "cpu") -> None:
        def column(values: tuple[int, ...] | None) -> Tensor:
            return torch.tensor(values or (0,) * case.batch).to(device, non_blocking=True)[:, None]

        self.case = case
        self.rows, self.keys = torch.arange(case.q_extent, device=device), torch.arange(case.kv_extent, device=device)
        self.q_lens, self.kv_lens, self.padding = column(case.q_lens), column(case.kv_lens), column(case.left_padding)
        self.first_query = self.kv_lens - self.q_lens  # the index of its token
        self.first_new = self.kv_lens - column(case.appended_lens)
        self.diagonal = 0 * self.first_query if case.causal == "top_left" else self.first_query
        self.sink_end = self.padding + case.sink_tokens
        self.prefix_end = self.padding + column(case.prefix_lens)
        self.prompt_end = self.padding + column(case.prompt_lens)

        self.is_query = self.rows < self.q_lens  # [B, Sq]
        self.is_key = self.keys < self.kv_lens  # [B, Sk], in the left padding or not
        self.is_new = self.is_key & (self.keys >= self.first_new)
        # [B, Sq, Sk]: all that a call may read. Patterns and masks hide more.
        self.band = self.within_right_bounds() & self.within_left_bounds(self.diagonal + self.rows)

    def within_right_bounds(self) -> Tensor:
        case = self.case
        right = 0 if case.causal or case.chunk or case.block_sparse else (case.window or (None, None))[1]
        within = self.is_query[:, :, None] & (self.is_key & (self.keys >= self.padding))[:, None]
        if right is None or case.tree:
            return within
        end = torch.maximum(self.diagonal + self.rows + right + 1, self.prefix_end)
        return within & (self.keys < end[:, :, None])

    def within_left_bounds(self, queries: Tensor) -> Tensor:
        return (self.keys >= self.left_edge(queries)[:, :, None]) | (self.keys < self.sink_end)[:, None]

    def left_edge(self, queries: Tensor) -> Tensor:
        """The index of the first key, sink tokens aside, that the queries at these indices see."""
        case, edge = self.case, self.padding.expand_as(queries)
        if case.chunk:
            edge = edge + (queries - self.padding).clamp(min=0) // case.chunk * case.chunk
        if case.window and case.window[0] is not None:
            edge = torch.maximum(edge, queries - case.window[0] + case.sink_tokens)
        return edge

    def position_of(self, indices: Tensor) -> Tensor:
        """Under a position shift, the tokens that no query of the call sees are not counted."""
        if self.case.position_shift:
            unseen = (self.left_edge(self.diagonal) - self.sink_end).clamp(min=0)
            indices = indices - unseen * (indices >= self.sink_end)
        return indices - self.padding

    def count_positions(self) -> int:
        """The fewest rows that a table indexed by position may have."""
        ends = self.position_of(torch.maximum(self.kv_lens, self.diagonal + self.q_lens))
        return max(int(ends.max()), 1)
