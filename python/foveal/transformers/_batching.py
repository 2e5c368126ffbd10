"""Admits Foveal to continuous batching, whose list of backends is closed. Other models keep transformers' manager."""

import copy
from typing import Any

import transformers
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from foveal._runtime._releases import major_minor
from foveal.transformers._paged import PagedCache, require_foveal
from foveal.transformers._rehearsal import rehearse


def require_release(feature: str) -> None:
    """Earlier releases differ in the parts of the cache, the manager and the server that Foveal extends."""
    if major_minor(transformers.__version__) < (5, 27):
        raise RuntimeError(
            f"{feature} on Foveal needs transformers 5.27 or later, and this is {transformers.__version__}; "
            "upgrade transformers"
        )


class Manager(ContinuousBatchingManager):
    def __init__(
        self, model: Any, generation_config: Any, continuous_batching_config: Any, workload_hints: Any = None
    ) -> None:
        require_release("continuous batching")
        settings = _resolve_as_for_flash(model, continuous_batching_config, workload_hints)
        super().__init__(model, generation_config, settings, workload_hints)
        self.continuous_batching_config = settings
        if self._reads_in_place:  # transformers takes the table away again from a model with a window
            settings.max_blocks_per_request = _table_width(continuous_batching_config, workload_hints)

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """transformers calls this for a new manager, and again whenever it reuses a persistent one."""
        require_foveal(model.config.get_text_config())
        self._reads_in_place = rehearse(model.eval())

    def _build_cache_and_batch_processor(self, *args: Any, **kwargs: Any) -> Any:
        processor: Any = super()._build_cache_and_batch_processor(*args, **kwargs)
        processor.cache.__class__, processor.cache.reads_in_place = PagedCache, self._reads_in_place
        return processor

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """Raises a refusal that ended the thread, where `generate_batch` would return requests with no tokens."""
        was_started = self._generation_thread is not None
        super().stop(*args, **kwargs)
        if was_started and isinstance(error := self.background_thread_status.fatal_error, ValueError | TypeError):
            raise error


def _resolve_as_for_flash(model: Any, settings: Any, hints: Any) -> Any:
    """Foveal needs no mask either, so it takes FlashAttention's defaults: CUDA graphs and asynchronous batching."""
    config, settings = copy.copy(model.config.get_text_config()), copy.copy(settings)
    config._attn_implementation_internal = "flash"
    settings.max_blocks_per_request = 0  # transformers would look for FlashAttention's kernel
    return initialization.resolve_continuous_batching_config(config, settings, hints, model.device)


def _table_width(settings: Any, hints: Any) -> Any:
    settings = copy.copy(settings)
    initialization.resolve_using_hints(settings, hints)
    initialization.resolve_without_hints(settings)
    return settings.max_blocks_per_request


def _new_manager(cls: type, model: Any = None, *_: Any, **__: Any) -> Any:
    is_chosen = model is not None and model.config.get_text_config()._attn_implementation == "foveal"
    return object.__new__(Manager if is_chosen and cls is ContinuousBatchingManager else cls)


ContinuousBatchingManager.__new__ = staticmethod(_new_manager)  # type: ignore[method-assign]
