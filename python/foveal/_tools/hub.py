"""Loads a model's parts for the command line, which says in one line why it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from foveal._api._model_config import refuse_text


def load_config(name: str) -> Any:
    import transformers

    with _loading(name) as options:
        refuse_text(transformers.PreTrainedConfig.get_config_dict(name, **options)[0])
        return transformers.AutoConfig.from_pretrained(name, **options)


def load(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, of a name on the Hugging Face Hub or of a path."""
    with _loading(name) as where:
        return kind.from_pretrained(name, **where, **options)


@contextmanager
def _loading(name: str) -> Iterator[dict[str, Any]]:
    _quieten()
    offline = not Path(name).exists() and not _hub_answers(name)
    try:
        yield {"local_files_only": offline}
    except Exception as error:  # a damaged config or checkpoint can raise anything
        if isinstance(cause := error.__context__, JSONDecodeError | UnicodeError):
            raise ValueError(
                f"could not load {name}: {_gist(error)} Save it as JSON in plain UTF-8: {cause}"
            ) from error
        if offline and isinstance(error, OSError):
            raise OSError(f"could not load {name}: it is not on this machine, and the Hub is out of reach") from error
        raise ValueError(f"could not load {name}: {_gist(error)}") from error


@cache
def _hub_answers(name: str) -> bool:
    """Asks once. A download would retry each file for half a minute."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except HFValidationError as error:
        raise ValueError(f"could not load {name}: it is neither a folder nor a name such as owner/model") from error
    except HfHubHTTPError as error:
        return error.response.status_code < 500
    except Exception:  # the errors of its HTTP client share no other base
        return False
    return True


def _gist(error: Exception) -> str:
    first, *others = str(error).strip().splitlines() or [type(error).__name__]
    return f"{first} {others[0].strip()}" if first.endswith(":") and others else first


def _quieten() -> None:
    """Keeps retries and advice out of the output. A download still shows its progress."""
    import huggingface_hub.utils.logging
    import transformers.utils.logging

    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.utils.logging.set_verbosity_error()
