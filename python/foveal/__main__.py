"""The command line."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from foveal import __version__

# Each module has add_arguments(parser) and run(args). Only the chosen one is imported, as some need torch.
COMMANDS = {
    "info": ("foveal._tools.info", "show the versions, the CPU, the GPUs and the kernel cache"),
    "generate": ("foveal._tools.generate", "stream text from a transformers model"),
    "precompile": ("foveal._tools.precompile", "fill the kernel cache, so that serving a model compiles nothing"),
    "check": ("foveal._tools.check", "test each feature on each backend of this machine"),
    "bench": ("foveal._tools.bench.rows", "time Foveal against the other attention libraries on this machine"),
    "bench models": ("foveal._tools.bench.models", "time a decode step of whole models"),
    "bench host": ("foveal._tools.bench.host", "time the host's share of an eager call"),
    "bench video": ("foveal_benchmarks.video", "time a block of a video model, and its attention over several ranks"),
    "bench scaling": ("foveal_benchmarks.scaling", "time one rank of many, and predict the speed-up"),
    "bench adapters": ("foveal_benchmarks.adapters", "time each adapter against the native call"),
    "bench generate": ("foveal_benchmarks.generate", "time a whole generate call of a fused model"),
    "bench --draw": ("foveal._tools.bench.charts", "draw charts of saved results"),
    "race": ("foveal_benchmarks.race.command", "time the steps of a server against the kernels that servers run"),
}

# What pip must be given for each module that a command may lack.
_REQUIREMENTS = {
    "torch": "torch",
    "transformers": "transformers",
    "huggingface_hub": "transformers",
    "tensorrt": "tensorrt",
    "rich": "'foveal[bench]'",
    "charset_normalizer": "'foveal[bench]'",
    "matplotlib": "'foveal[charts]'",
    "foveal_benchmarks": "./benchmarks, in a checkout of Foveal",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = _join_command(list(sys.argv[1:] if arguments is None else arguments))
    parser = argparse.ArgumentParser(prog="foveal", description="Attention for inference.")
    parser.add_argument("--version", action="version", version=f"foveal {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, (module_name, summary) in COMMANDS.items():
            # A script that shortened a flag would break when another flag is added.
            command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
            if name in arguments[:1]:
                module = importlib.import_module(module_name)
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(arguments)
        return int(args.run(args))
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        if missing not in _REQUIREMENTS:
            raise
        parser.exit(1, f"foveal {arguments[0]} needs {missing}: pip install {_REQUIREMENTS[missing]}\n")
    except (OSError, ValueError) as error:
        print(f"foveal {arguments[0]}:", *str(error).split(), file=sys.stderr)
        return 1


def _join_command(arguments: list[str]) -> list[str]:
    """Makes one argument of a command of two words, between which flags may stand."""
    for index, word in enumerate(arguments):
        if (command := f"{arguments[0]} {word}") in COMMANDS:
            return [command, *arguments[1:index], *arguments[index + 1 :]]
    return arguments


if __name__ == "__main__":
    sys.exit(main())
