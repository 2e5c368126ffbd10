"""The one peer that runs on a CPU too."""

from typing import Any

import torch
from torch import Tensor

from foveal._tools.bench.contenders import Runner
from foveal_benchmarks.race.inputs import Inputs


def sdpa(library: Any, inputs: Inputs) -> Runner:
    """Gathers each request's pages inside the timing. The masks are made outside the timing."""
    queries = inputs.q.split([request.tokens for request in inputs.step.requests])
    masks = [inputs.mask(index, torch.arange(len(q), device=q.device)) for index, q in enumerate(queries)]

    def attend(index: int, copy: int) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (queries[index][None], *inputs.gathered(index, copy)))
        out: Tensor = library.scaled_dot_product_attention(q, k, v, masks[index], enable_gqa=True)
        return out[0].transpose(0, 1)

    return lambda copy: torch.cat([attend(index, copy) for index in range(len(queries))])
