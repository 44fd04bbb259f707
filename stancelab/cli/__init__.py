"""The `stancelab` command: parse the arguments, call a command, and print its result."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from stancelab.cli.command import INTERRUPTED_STATUS, Command
from stancelab.cli.parser import build_parser
from stancelab.cli.terminal import log_to_stderr, print_json
from stancelab.utils.errors import StancelabError, replace_control_characters


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` (by default, the process's arguments) names, and return its exit status."""
    as_json = False
    try:
        with log_to_stderr():
            arguments = vars(build_parser().parse_args(argv))
            command: Command = arguments.pop("command")
            as_json = arguments.pop("json", False)
            _configure_process()
            return command.execute(arguments, as_json)
    except KeyboardInterrupt:
        message, status = "Interrupted. Finished work is saved; run the same command to resume.", INTERRUPTED_STATUS
    except Exception as error:
        if os.environ.get("STANCELAB_TRACEBACK"):
            raise
        message = _format_error(error)
        status = error.exit_status if isinstance(error, StancelabError) else StancelabError.exit_status
    print(replace_control_characters(message), file=sys.stderr)
    if as_json:
        print_json({"error": message})
    return status


def _configure_process() -> None:
    gc.set_threshold(100_000)  # A table's rows are many small, long-lived objects, so frequent collection is wasted.
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _skip_final_collection() -> None:
    """Save the time of freeing every object, unless triton is loaded: it prints those that remain as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _format_error(error: Exception) -> str:
    if isinstance(error, StancelabError | OSError):
        description = str(error)
    else:
        description = f"{type(error).__name__}: {error} (set STANCELAB_TRACEBACK=1 for the traceback)"
    return "\n".join([f"Error: {description}", *getattr(error, "__notes__", [])])
