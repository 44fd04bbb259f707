"""Run the examples on a page of the manual."""

import re
import shlex
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from stancelab import load
from stancelab.cli import main
from tests import scripted

ROOT = Path(__file__).parents[1]
SETUP_PROGRAMS = ("./dev", "ray")
"""These programs install stancelab or start a cluster, which the tests have already done."""


class CodeBlock(NamedTuple):
    language: str
    code: str


def write_vllm_stub(directory):
    """Write a `vllm` program that starts the scripted server."""
    program = directory / "vllm"
    program.write_text(f'#!/bin/sh\nshift\nexec "{sys.executable}" "{scripted.__file__}" --model "$@"\n')
    program.chmod(0o755)


def read_code_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [CodeBlock(*match) for match in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)]


def expand_wildcard(argument):
    if "*" not in argument:
        return argument
    paths = list(Path().glob(argument))
    assert len(paths) == 1, f"{argument} must match one path, but matches {paths}."
    return str(paths[0])


def run_shell_commands(code):
    """Run each `stancelab` command in this process, and return their count."""
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    commands = [command for command in commands if command and command[0] not in SETUP_PROGRAMS]
    for program, *arguments in commands:
        assert program == "stancelab"
        assert main([expand_wildcard(argument) for argument in arguments]) == 0, shlex.join(arguments)
    return len(commands)


def run_page(page, replacements):
    """Run the code blocks of `page` in order, after applying the string `replacements`. Return the example count.

    Python blocks share one namespace. A TOML block is saved under the name in its first line, for later commands.
    """
    namespace, example_count = {"__name__": "__main__"}, 0
    for language, code in read_code_blocks(page):
        for original, replacement in replacements.items():
            code = code.replace(original, replacement)
        match language:
            case "sh":
                example_count += run_shell_commands(code)
                continue
            case "python":
                exec(compile(code, f"<example in {page}>", "exec"), namespace)
            case "toml":
                tomllib.loads(code)
                Path(re.match(r"# (\w+\.toml)\n", code)[1]).write_text(code, encoding="utf-8")
            case "text":  # A command on files that the tests of `data` create.
                continue
            case "csv":
                Path("example.csv").write_text(code, encoding="utf-8")
                load("example.csv")
            case _:
                raise AssertionError(f"{page} has a code block in the unsupported language {language!r}.")
        example_count += 1
    return example_count
