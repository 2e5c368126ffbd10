"""What the hardware can do: the rates of a large matrix product and of a plain read, timed as the rows are."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from foveal._tools.bench.features import channel_bytes
from foveal._tools.bench.timing import Timer
from foveal._tools.bench.workloads import EIGHT_BIT, Workload

GEMM_SIZE = {"cuda": 8192, "cpu": 1024}
READ_BYTES = {"cuda": 2**31, "cpu": 2**28}
PER_MICROSECOND = {"GB/s": 1e3, "GFLOP/s": 1e3, "TFLOP/s": 1e6}


class Limits:
    """Each limit is measured when a row first needs it."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._rates: dict[tuple[str, str], float] = {}

    def of(self, workload: Workload, dtype: torch.dtype, unit: str) -> float:
        """The rate that the workload would have at the limit."""
        device = workload.device
        if unit == "GB/s":
            return self.of_read(device) * dtype.itemsize / channel_bytes(workload, dtype)  # rates count q's dtype
        if device == "cuda" and workload.feature == EIGHT_BIT and torch.cuda.get_device_capability() >= (8, 9):
            dtype = torch.float8_e4m3fn
        return self.of_product(device, dtype, unit)

    def of_read(self, device: str) -> float:
        """In GB/s."""
        return self._rate(f"{device} read", "GB/s", device, partial(_read, device))

    def of_product(self, device: str, dtype: torch.dtype, unit: str) -> float:
        operands = [dtype]
        if device == "cpu":
            operands.append(torch.float32)  # the faster, unless the CPU has 16-bit products
        return max(
            self._rate(f"{device} GEMM in {each}", unit, device, partial(_gemm, device, each)) for each in operands
        )

    def __str__(self) -> str:
        rates = [f"{name.replace('torch.', '')} {rate:.0f} {unit}" for (name, unit), rate in self._rates.items()]
        return f"Limits in this run: {', '.join(rates) or 'none measured'}"

    def _rate(self, name: str, unit: str, device: str, make: Callable[[], tuple[Callable[[], Tensor], int]]) -> float:
        if (name, unit) not in self._rates:
            call, work = make()
            microseconds = self._timer.time_calls({name: call}, device)[name]
            self._rates[name, unit] = work / microseconds / PER_MICROSECOND[unit]
        return self._rates[name, unit]


def _read(device: str) -> tuple[Callable[[], Tensor], int]:
    return torch.ones(READ_BYTES[device] // 4, device=device).sum, READ_BYTES[device]


def _gemm(device: str, dtype: torch.dtype) -> tuple[Callable[[], Tensor], int]:
    size = GEMM_SIZE[device]
    a, b = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    if dtype != torch.float8_e4m3fn:
        return partial(torch.mm, a, b.T), 2 * size**3
    one = torch.ones((), device=device)
    return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), 2 * size**3
