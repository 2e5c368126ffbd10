"""Detects any change to some modules except in the values of their tensors, fast enough to do so at every step."""

import sys
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_MODELS = "transformers.models."
_OF_A_FORWARD_PASS = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_OF_NO_EFFECT = vars(torch.nn.Module()).keys() - _OF_A_FORWARD_PASS


class Snapshot:
    """The value of each attribute of each module, in flat lists, so that every loop of `holds` runs in C."""

    def __init__(self, roots: list[Any], configs: list[Any]) -> None:
        self.modules = [x for root in roots for x in root.modules()]
        self._owners = [*self.modules, *configs]
        self._types = list(map(type, self._owners))
        bases = {base for root in roots for base in type(root).__mro__ if base.__module__.startswith(_MODELS)}
        self._namespaces: list[Any] = [
            *map(vars, (*self._owners, *{*self._types, *bases}, *{sys.modules[base.__module__] for base in bases})),
            *(torch_hooks._global_forward_hooks, torch_hooks._global_forward_pre_hooks),
            *(ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping),
        ]
        self._copies = [dict(x) for x in self._namespaces]

        # Children, weights and hooks are in dicts that change in place, as are PEFT's scales.
        attributes = [x for each in self._owners for name, x in vars(each).items() if name not in _OF_NO_EFFECT]
        containers = [x for x in attributes if isinstance(x, (dict, list, set))]
        self._empty = [x for x in containers if not x]
        self._views = [x.values() if isinstance(x, dict) else x for x in containers if x]
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

        tensors = [x for x in attributes + self._items if isinstance(x, Tensor)]
        self._tensors = [x for x in tensors if type(x) in (Tensor, torch.nn.Parameter)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self.knows_addresses = len(self._tensors) == len(tensors)

    def holds(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._views)) == self._lengths
                and all(map(is_, chain.from_iterable(self._views), self._items))
                and list(map(type, self._owners)) == self._types
                and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
                and self._namespaces == self._copies
            )
        except (RuntimeError, ValueError):  # an attribute has a new array, whose == gives no bool
            return False
