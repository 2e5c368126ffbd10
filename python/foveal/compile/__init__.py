"""Finds attention in a traced model and hands it to Foveal: `torch.compile(model, backend="foveal")`."""

import torch
import torch._dynamo

from foveal.compile import _backend
from foveal.compile._backend import report
from foveal.compile._pass import Finding, rewrite

__all__ = ["Finding", "report", "rewrite"]

# An installed package has an entry point, and torch refuses a name that is registered twice.
if "foveal" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(_backend.backend, name="foveal")
