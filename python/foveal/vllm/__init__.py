"""Foveal as vLLM's attention backend: `vllm serve MODEL --attention-backend CUSTOM`.

There is nothing to call. vLLM finds the backend through the entry point in `foveal_vllm`.
"""

__all__: list[str] = []
