"""`python -m foveal.transformers serve` is `transformers serve`, with Foveal as the default attention."""

import sys

from foveal.transformers._batching import require_release


def main(arguments: list[str]) -> None:
    if arguments[:1] != ["serve"]:
        sys.exit("usage: python -m foveal.transformers serve [the arguments of `transformers serve`]")
    try:
        require_release("transformers serve")
    except RuntimeError as error:
        sys.exit(str(error))

    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        sys.exit("transformers serve needs a web server: pip install 'transformers[serving]'")

    from transformers.cli.transformers import app

    from foveal.transformers._serve import admit

    admit()
    app(arguments, prog_name="python -m foveal.transformers")


if __name__ == "__main__":
    main(sys.argv[1:])
