"""The `fxlathe` command.

Each command is a module here whose docstring is its help, with `add_arguments(parser)` and
`run(arguments)`. It imports torch inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

_COMMANDS: list[str] = [
    # A hyphen is an underscore in the module's name.
    "generate",
    "eval",
    "bench",
    "explain",
    "compress",
    "compress-weights",
]

# What a user can mend. Anything else is a fault of ours, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, MemoryError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxlathe", description="Compress a model and run it on SIMD kernels.")
    parser.add_argument(
        "--version", action="store_true", help="show the versions, instruction set and threads"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _print_version() -> None:
    from importlib.metadata import version

    import torch

    from fxlathe.kernels import native

    print(
        f"fxlathe {version('fxlathe')} (torch {torch.__version__}, "
        f"instruction set {native.isa()}, threads {native.threads()})"
    )


def _keep_to_the_cpu_quota() -> None:
    """The kernels do so anyway. The command owns its process, so torch's ops can too."""
    import torch

    from fxlathe.kernels import native

    if native.threads() < torch.get_num_threads():
        torch.set_num_threads(native.threads())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        if arguments.version:
            _print_version()
        elif hasattr(arguments, "run"):
            _keep_to_the_cpu_quota()
            return arguments.run(arguments) or 0
        else:
            parser.print_help(sys.stderr)
            return 2
    except KeyboardInterrupt:
        print("fxlathe: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if os.environ.get("FXLATHE_TRACEBACK"):
            raise
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"fxlathe: error: {message}", file=sys.stderr)
        return 1
    return 0
