"""The declaration of a subcommand, and its execution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from pkgutil import resolve_name
from typing import Any

from stancelab.cli.arguments import CommandParser
from stancelab.cli.terminal import print_json

ROWS_FAILED_STATUS = 3
INTERRUPTED_STATUS = 130

type Arguments = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand. The options that the user sets become keyword arguments of its function.

    Attributes:
        name: The word that selects it.
        description: Its one-line help.
        function: The `"module:name"` of the function that it calls, which is imported only then.
        directories: Which of `--cache` and `--runs` the function takes.
        add_arguments: Adds its other arguments to its parser.
        preprocessors: Each validates or rewrites the parsed arguments in place, before the call.
        print_result: Prints the function's result as text.
        serialize_result: Returns the object that `--json` prints instead.
        get_exit_status: Returns the exit status for the function's result.
    """

    name: str
    description: str
    function: str
    directories: Sequence[str] = ()
    add_arguments: Callable[[CommandParser], None] = lambda parser: None
    preprocessors: Sequence[Callable[[Arguments], None]] = ()
    print_result: Callable[[Any], None]
    serialize_result: Callable[[Any], Mapping[str, Any]] = methodcaller("to_dict")
    get_exit_status: Callable[[Any], int] = lambda result: 0

    def execute(self, arguments: Arguments, as_json: bool) -> int:
        """Call the function with `arguments`, print its result, and return the exit status."""
        for preprocess in self.preprocessors:
            preprocess(arguments)
        result = resolve_name(self.function)(**arguments)
        if as_json:
            print_json(self.serialize_result(result))
        else:
            self.print_result(result)
        return self.get_exit_status(result)
