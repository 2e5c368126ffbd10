"""Loads a model's parts for the command line, which says in one line why it cannot."""

from functools import cache
from pathlib import Path
from typing import Any


def load(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, of a name on the Hugging Face Hub or of a path."""
    _quieten()
    offline = not Path(name).exists() and not _hub_answers(name)
    try:
        return kind.from_pretrained(name, local_files_only=offline, **options)
    except Exception as error:  # a damaged config or checkpoint can raise anything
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
