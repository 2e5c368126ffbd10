"""Loads a model's parts for the command line, which says in one line why it cannot."""

import textwrap
from collections.abc import Callable
from functools import cache
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from foveal._api._model_config import refuse_text


def check_name(name: str) -> None:
    """Does not need transformers, which takes seconds to import."""
    if not Path(name).exists():
        _hub_answers(name)
    elif Path(name).is_dir() and not Path(name, "config.json").exists():
        raise ValueError(f"could not load {name}: the folder has no config.json")


def load_config(name: str) -> Any:
    check_name(name)
    import transformers

    def from_pretrained(name: str, **options: Any) -> Any:
        refuse_text(transformers.PreTrainedConfig.get_config_dict(name, **options)[0])
        return transformers.AutoConfig.from_pretrained(name, **options)

    return load(from_pretrained, name)


def load_model(name: str, **options: Any) -> Any:
    import transformers

    def from_pretrained(name: str, **where: Any) -> Any:
        # Where PEFT is installed, transformers looks for an adapter with arguments of their own.
        return transformers.AutoModelForCausalLM.from_pretrained(name, adapter_kwargs=dict(where), **where, **options)

    return load(from_pretrained, name)


def load(from_pretrained: Callable[..., Any], name: str) -> Any:
    """`name` is a model on the Hugging Face Hub, or a path."""
    import transformers.utils.logging

    transformers.utils.logging.set_verbosity_error()
    offline = not Path(name).exists() and not _hub_answers(name)
    try:
        return from_pretrained(name, local_files_only=offline)
    except Exception as error:  # a damaged config or checkpoint can raise anything
        reason = textwrap.shorten(str(error).partition("\n\n")[0], 300) or type(error).__name__
        if isinstance(cause := error.__context__, JSONDecodeError | UnicodeError):
            reason += f" Save it as JSON in plain UTF-8: {cause}"
        elif offline and isinstance(error, OSError):
            reason = "it is not on this machine, and the Hub is out of reach"
        raise ValueError(f"could not load {name}: {reason}") from error


@cache
def _hub_answers(name: str) -> bool:
    """Asks once. Left to itself, the Hub's client retries each absent file for 23 seconds before it takes the cache."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except HFValidationError as error:
        raise ValueError(f"could not load {name}: it is neither a folder nor a name such as owner/model") from error
    except Exception as error:  # the errors of its HTTP client share no other base
        return isinstance(error, HfHubHTTPError) and error.response.status_code < 500
    return True
