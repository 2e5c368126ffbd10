import math

import pytest
import torch

from foveal._tools.bench.overflows import count


@pytest.mark.parametrize(
    ("dtype", "first", "later", "expected"),
    [
        (torch.bfloat16, 0, 80, {}),
        (torch.bfloat16, 0, 88, {"redone": 2}),  # a thread adds up 64 such weights
        (torch.float16, 0, 8, {}),
        (torch.float16, 0, 88, {"shrunk": 8}),
        (torch.float16, 0, 130, {"shrunk": 8, "redone": 2}),
        (torch.float16, 2000, 2200, {"far": 2}),
    ],
)
def test_a_jump_after_the_first_tile_is_counted(dtype, first, later, expected):
    q, k = torch.ones(1, 256, 1), torch.tensor([first] * 128 + [later] * 128).view(1, 256, 1)
    events, jump = count(q.to(dtype), k.to(dtype), math.log(2), causal=True)
    assert +events == {"pieces": 2, "steps": 16 + 8, **expected}
    assert jump == later - first
