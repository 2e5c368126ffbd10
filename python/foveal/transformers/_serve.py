"""Admits Foveal to `transformers serve`, whose list of backends is closed."""

from typing import Any

from transformers.cli.serving import model_manager


class Loader(model_manager.ModelLoader):
    """The server pickles its loader for each model's process, which thereby imports Foveal."""

    def __init__(self, *, attn_implementation: str | None = None, **options: Any) -> None:
        is_foveal = attn_implementation in (None, "foveal")
        super().__init__(attn_implementation="eager" if is_foveal else attn_implementation, **options)
        if is_foveal:
            self.attn_implementation = "foveal"


def admit() -> None:
    model_manager.ModelLoader = Loader  # type: ignore[misc, assignment]
