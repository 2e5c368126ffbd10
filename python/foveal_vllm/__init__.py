"""vLLM's entry point. Every process of every vLLM run calls it, so it lies outside `foveal`, and does not import it."""

from pkgutil import resolve_name
from typing import Any

BACKEND = "foveal.vllm._backend.Backend"
MLA_BACKEND = "foveal.vllm._backend.MlaBackend"
SPARSE_MLA_BACKEND = "foveal.vllm._sparse_backend.SparseMlaBackend"


def register() -> None:
    """Makes `--attention-backend CUSTOM` name Foveal, unless another plugin has taken that name."""
    try:
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a release with no such registry must still start, for those who do not want Foveal there
        return

    # A name of our own would not do: a spawned engine unpickles its config before it loads the plugins.
    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden():
        return
    register_backend(custom, BACKEND)
    _extend_choice(type(current_platform), custom)


def _extend_choice(platform: Any, custom: Any) -> None:
    """MLA needs classes of its own under the same name, and the CPU platform ignores the user's choice."""
    choose = platform.get_attn_backend_cls

    def choose_foveal(selected_backend: Any, attn_selector_config: Any, *more: Any, **named: Any) -> Any:
        if selected_backend is not custom or custom.get_path() != BACKEND:
            return choose(selected_backend, attn_selector_config, *more, **named)
        mla_path = SPARSE_MLA_BACKEND if attn_selector_config.use_sparse else MLA_BACKEND
        path = mla_path if attn_selector_config.use_mla else BACKEND
        asked = attn_selector_config._asdict() | {"device_capability": platform.get_device_capability()}
        if reasons := resolve_name(path).validate_configuration(**asked):
            raise ValueError(f"Foveal, the backend CUSTOM, cannot serve this configuration: {'; '.join(reasons)}")
        return path

    platform.get_attn_backend_cls = staticmethod(choose_foveal)
