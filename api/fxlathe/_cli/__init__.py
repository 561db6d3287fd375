"""The `fxlathe` command.

`arguments` declares the commands. Each is a module here with `run(arguments)`, and is imported only
when it runs, so that `--help` answers without torch.
"""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from fxlathe._cli.arguments import make_parser, with_revision


def _user_errors() -> tuple[type[Exception], ...]:
    """What a user can mend. Anything else is a fault of ours, and keeps its traceback."""
    of_torch = [sys.modules["torch"].OutOfMemoryError] if "torch" in sys.modules else []
    return ValueError, OSError, ImportError, MemoryError, *of_torch


def _run(arguments: Namespace) -> None:
    from importlib.metadata import version

    import torch

    from fxlathe.kernels import native

    if arguments.version:
        facts = f"torch {torch.__version__}, instruction set {native.isa()}"
        return print(f"fxlathe {version('fxlathe')} ({facts}, threads {native.threads()})")
    from fxlathe.checkpoints.opening import locate

    locate.cache_clear()
    with_revision(arguments)
    # The kernels keep to the CPU quota anyway. The command owns its process, so torch can too.
    if native.threads() < torch.get_num_threads():
        torch.set_num_threads(native.threads())
    importlib.import_module(f"{__name__}.{arguments.command.replace('-', '_')}").run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if not (arguments.command or arguments.version):
        parser.print_help(sys.stderr)
        return 2
    try:
        _run(arguments)
    except KeyboardInterrupt:
        print("fxlathe: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _user_errors() as error:
        if os.environ.get("FXLATHE_TRACEBACK"):
            raise
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"fxlathe: error: {message}", file=sys.stderr)
        return 1
    return 0
