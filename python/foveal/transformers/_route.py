"""The backend of a fused model. It hands each mask and attention call to the pass that this thread is running."""

import threading
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

from foveal.transformers import _interface, _masks

BACKEND = "foveal_fused"


class _Running(threading.local):
    """Not all models hand a decoder's keywords down to their attention, so the pass cannot travel as one."""

    now: Any = None  # a `Step` or a `Probe`
    layer: Any = None  # the plan or the record of the attention module that is in progress


running = _Running()


def _attend(*args: Any, **keywords: Any) -> Any:
    """Other modules with the same config, such as cross attention, get the plain backend."""
    return (_interface._attend if running.layer is None else running.now.attend)(*args, **keywords)


def _make_mask(*args: Any, **keywords: Any) -> Any:
    """A vision-language model may make its masks before it calls the decoder."""
    return (_masks.make_mask if running.now is None else running.now.make_mask)(*args, **keywords)


AttentionInterface.register(BACKEND, _attend)
AttentionMaskInterface.register(BACKEND, _make_mask)
