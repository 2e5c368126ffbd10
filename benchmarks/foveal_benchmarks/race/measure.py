"""Compiles for some steps, and races one."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from foveal._api._sweep import Gpu
from foveal._runtime._compilers import compile_each
from foveal._tools.bench import timing
from foveal._tools.bench.inputs import ROTATED_BYTES
from foveal._tools.bench.limits import PER_MICROSECOND, Limits
from foveal._tools.bench.measure import Entrant, Result, call_side_by_side, check_and_time
from foveal_benchmarks.race import ours
from foveal_benchmarks.race.inputs import Check, Inputs
from foveal_benchmarks.race.peers import PEERS, Peer
from foveal_benchmarks.race.step import DTYPE, Step


class Raced(NamedTuple):
    step: Step
    results: dict[str, Result]  # by contender

    @property
    def best_peer(self) -> str | None:
        times = {name: time for name in PEERS if (time := self.time(name))}
        return min(times, key=times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over Foveal's."""
        theirs, own = self.time(self.best_peer), self.time(ours.FOVEAL)
        return theirs / own if theirs and own else None

    @property
    def cost(self) -> float | None:
        """Foveal's time over that of its plain step, less one."""
        own, plain = self.time(ours.FOVEAL), self.time(ours.PLAIN)
        return own / plain - 1 if own and plain else None

    def time(self, name: str | None) -> float | None:
        return self.results[name].microseconds if name in self.results else None


def race(step: Step, peers: Sequence[str], timer: timing.Timer, limits: Limits) -> Raced:
    refused = {name: Result("refused", note=note) for name in peers if (note := PEERS[name].refusal(step))}
    own_steps, entrants = ours.steps_of(step), {}
    with timing.side_stream(step.device):
        for name, own in own_steps.items():
            torch.manual_seed(0)  # so that a wrong result recurs when its step is raced alone
            inputs = Inputs(own, ROTATED_BYTES)
            check, copies = Check(inputs), len(inputs.pools)
            entrants[name] = Entrant(partial(ours.prepare, inputs), check.error_of(in_eight_bits=False), copies)
            for peer in peers if name == ours.FOVEAL else ():
                if peer not in refused:
                    error = check.error_of(in_eight_bits=step.layer.fp8 and PEERS[peer].rounds_q)
                    entrants[peer] = Entrant(partial(PEERS[peer].prepare, inputs), error, copies)
        results = check_and_time(entrants, step.device, timer)
    for name, result in results.items():
        _add_rate(own_steps.get(name, step), result, limits)
    return Raced(step, results | refused)


def _add_rate(step: Step, result: Result, limits: Limits) -> None:
    """In the unit of whichever limit, the memory's or the products', bounds the step."""
    flops = "GFLOP/s" if step.device == "cpu" else "TFLOP/s"
    amounts = {"GB/s": step.moved_bytes, flops: step.operations}
    rates = {"GB/s": limits.of_read(step.device), flops: limits.of_product(step.device, DTYPE, flops)}
    unit = max(amounts, key=lambda unit: amounts[unit] / PER_MICROSECOND[unit] / rates[unit])
    if result.microseconds:
        result.rate, result.unit = amounts[unit] / PER_MICROSECOND[unit] / result.microseconds, unit
        result.share = result.rate / rates[unit]


def compile_ahead(peers_of: Mapping[Step, Sequence[str]]) -> None:
    """Foveal's kernels take a process each, and FlashInfer's modules a thread. The race meets any failure again."""
    start, gpu = time.perf_counter(), Gpu.of(torch.cuda.current_device())
    kernels = ours.kernels_for(peers_of, gpu)
    print(f"Compiling {len(kernels)} kernels of Foveal", flush=True)
    try:
        list(compile_each((*kernel, gpu.arch) for kernel in kernels))
    except OSError as error:
        print(f"The rest will compile one at a time, after this failure: {error}", flush=True)

    # Steps that agree in these need the same modules.
    firsts = {
        (name, step.layer, step.q_len == 1): partial(_call_once, PEERS[name], step)
        for step, names in peers_of.items()
        for name in names
        if PEERS[name].runs_nvcc and not PEERS[name].refusal(step)
    }
    if firsts:
        print(f"Compiling for {len(firsts)} calls of FlashInfer", flush=True)
        call_side_by_side(firsts.values())
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)


def _call_once(peer: Peer, step: Step) -> None:
    runner = peer.prepare(Inputs(step))
    runner(0)
    torch.cuda.synchronize()  # before the runner frees the buffers of its plan
