"""Generate reference.md from the argument parser and the docstrings: `python -m docs.make_reference`."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel

import stancelab
from stancelab.cli.arguments import CommandParser
from stancelab.cli.parser import build_parser
from stancelab.fusion.registry import MODELS
from stancelab.fusion.settings import Settings
from stancelab.llm.settings import LLM, get_settings_classes

REFERENCE_PATH = Path(__file__).with_name("reference.md")
SHARED_OPTION_GROUPS = ("data", "LLM", "training")
CLASSES_WITH_METHODS = ("StanceClassifier", "Annotator")
DOCSTRING_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: +.*)?(?:\n|\Z))+)", re.M)


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def iterate_command_parsers(parser: CommandParser) -> Iterator[CommandParser]:
    """Yield the parsers under `parser` that have no subcommands."""
    subparser_actions = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not subparser_actions:
        yield parser
    for action in subparser_actions:
        for child in action.choices.values():
            yield from iterate_command_parsers(child)


def format_argument_row(action: argparse.Action) -> list[str]:
    metavar = "" if action.nargs == 0 else action.metavar or "/".join(action.choices or [action.dest.upper()])
    return [f"`{' '.join([*action.option_strings, metavar]).strip()}`", (action.help or "").replace("%%", "%")]


def iterate_command_sections() -> Iterator[str]:
    """Yield a section for each command, and then one for each group of options that commands share."""
    shared_rows: dict[str, dict[str, list[str]]] = {title: {} for title in SHARED_OPTION_GROUPS}
    for parser in iterate_command_parsers(build_parser()):
        parser.resolve_help()
        own_rows, group_links = [], []
        for group in parser._action_groups:
            rows = [
                format_argument_row(action)
                for action in group._group_actions
                if action.help != argparse.SUPPRESS and action.dest not in ("help", "json")
            ]
            if group.title in shared_rows:
                shared_rows[group.title] |= {row[0]: row for row in rows}
                group_links.append(f"[{group.title}](#{group.title.lower()}-options)")
            else:
                own_rows += rows
        shared_options = f" It also takes the {' and '.join(group_links)} options." if group_links else ""
        yield f"### {parser.prog}\n\n{parser.description}{shared_options}"
        yield format_table(["Argument", "Meaning"], own_rows)
    for title, rows_by_option in shared_rows.items():
        yield f"### {title[0].upper()}{title[1:]} options"
        yield format_table(["Option", "Meaning"], rows_by_option.values())


def format_settings(settings_class: type[BaseModel], base_class: type[BaseModel] | None = None) -> str:
    """Return a table of the fields of `settings_class`, except those that have the same default in `base_class`."""
    base_fields = base_class.model_fields if base_class else {}
    rows = [
        [
            f"`{name}`",
            "" if field.is_required() or field.default in (None, "", (), {}) else f"`{field.default}`",
            field.description or "",
        ]
        for name, field in settings_class.model_fields.items()
        if name not in base_fields or base_fields[name].default != field.default
    ]
    return format_table(["Setting", "Default", "Meaning"], rows)


def iterate_settings_sections() -> Iterator[str]:
    yield "## LLM settings\n\nSet them with `--llm-set KEY=VALUE`, or as keyword arguments in Python."
    yield format_settings(LLM)
    for engine, settings_class in get_settings_classes().items():
        yield f"### Settings of the {engine} engine\n\n{format_settings(settings_class, LLM)}"
    yield "## Model settings\n\nSet them with `--set KEY=VALUE`, or in `settings` in Python."
    yield format_settings(Settings)
    for name in MODELS:
        if (settings_class := MODELS[name].settings_class) is not Settings:
            yield f"### Settings of {name}\n\n{format_settings(settings_class, Settings)}"


def format_docstring_section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```\n\n"
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n\n"
    entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
    return f"**{title}:**\n\n" + "".join(f"- `{name}`: {description}\n" for name, _, description in entries) + "\n"


def format_docstring(documented: object) -> str:
    """Return the Google-style docstring of `documented` as Markdown."""
    return DOCSTRING_SECTION.sub(format_docstring_section, inspect.getdoc(documented) or "").strip()


def format_callable(name: str, function: Callable[..., object], heading: str = "###") -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{heading} {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{format_docstring(function)}"


def iterate_python_sections() -> Iterator[str]:
    yield (
        "## Python\n\nEach name is an attribute of `stancelab`. A command's result has the fields that `--json` "
        "prints, and a DataFrame as `table` if the command writes one. Invalid input raises `InputError`, and an LLM "
        "that cannot answer any request raises `EngineError`."
    )
    for class_name in CLASSES_WITH_METHODS:
        public_class = getattr(stancelab, class_name)
        yield format_callable(class_name, public_class)
        for name, member in vars(public_class).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod)
            # scikit-learn adds methods of its own to an estimator's class.
            if is_method and not name.startswith("_") and member.__module__ == public_class.__module__:
                yield format_callable(f"{class_name}.{name}", getattr(public_class, name), heading="####")
    for prefix, module in (("", stancelab), ("cache.", stancelab.cache)):
        for name in module.__all__:
            if name.islower() and inspect.isfunction(function := getattr(module, name)):
                yield format_callable(prefix + name, function)


def build_reference() -> str:
    sections = [
        "# Reference\n\nThis page is generated by `python -m docs.make_reference`.",
        f"## Commands\n\nEvery command takes `--json`. {build_parser().epilog}",
        *iterate_command_sections(),
        *iterate_settings_sections(),
        *iterate_python_sections(),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), encoding="utf-8")
