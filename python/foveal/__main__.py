"""The command line."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Only the chosen one is imported from foveal._tools, as some need torch.
_COMMANDS = {
    "info": "show the versions, the CPU, the GPUs and the kernel cache",
    "generate": "stream text from a transformers model",
    "precompile": "fill the kernel cache, so that serving a model compiles nothing",
    "bench": "race the other attention libraries on this machine",
    "check": "test each feature on each backend of this machine",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="foveal", description="Attention for inference.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, summary in _COMMANDS.items():
            # A script that shortened a flag would break when another flag is added.
            command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
            if name in arguments[:1]:
                module = importlib.import_module(f"foveal._tools.{name}" + ".command" * (name == "bench"))
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(arguments)
        return int(args.run(args))
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "matplotlib"):
            raise
        parser.exit(1, f"foveal {arguments[0]} needs {error.name}: pip install {error.name}\n")
    except (OSError, ValueError) as error:
        print(f"foveal {arguments[0]}:", *str(error).split(), file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
