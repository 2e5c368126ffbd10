"""Counts a diffusion model's steps by their timesteps, since a model is told of no step."""

import inspect
from typing import Any

import torch
from torch.nn import Module


class Steps:
    """Calls at one timestep are one step. A generation starts where the timesteps turn back."""

    def __init__(self, dense: int) -> None:
        self.dense, self.are_past_dense = dense, dense == 0
        self._timesteps: list[float] = []  # of this generation

    def note(self, timestep: float) -> None:
        seen = self._timesteps
        if len(seen) > 1 and (timestep - seen[-1]) * (seen[-1] - seen[-2]) < 0:
            seen.clear()
        if seen[-1:] != [timestep]:
            seen.append(timestep)
        self.are_past_dense = len(seen) > self.dense


class StepCounter:
    """A forward pre-hook that reads a model's `timestep`, which makes the host wait for a GPU."""

    def __init__(self, model: Module, steps: Steps) -> None:
        self.model, self.steps = getattr(model, "_orig_mod", model), steps
        names = list(inspect.signature(type(self.model).forward).parameters)[1:]
        if "timestep" not in names:
            raise ValueError(
                f"dense_steps is given, but {type(self.model).__name__} takes no timestep to count them by"
            )
        self.position = names.index("timestep")

    def attach(self) -> None:
        self.model._foveal_steps = self.model.register_forward_pre_hook(self, with_kwargs=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, _: Module, args: Any, keywords: dict[str, Any]) -> None:
        timestep = keywords["timestep"] if "timestep" in keywords else args[self.position]
        self.steps.note(float(torch.as_tensor(timestep).max()))
