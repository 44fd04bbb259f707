"""A prompt template, and the values of its fields for each post."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from stancelab.data import Codebook, Posts
from stancelab.data.fields import check_field, read_field
from stancelab.data.identity import normalize_text
from stancelab.data.verdicts import get_choices
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, compute_digest, read_text

FIELDS = ("text", "context", "source", "target", "domain", "labels", "definitions", "answers")
_PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}|\{(\w+)\}")


def _parse_lines(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each line of a template as a format string, with the names of its fields."""
    for line in text.split("\n"):
        parts = _PLACEHOLDER.sub(lambda match: f"\0{match[1] or match[2]}\0", line).split("\0")
        escaped_parts = [
            f"{{{part}}}" if index % 2 else part.replace("{", "{{").replace("}", "}}")
            for index, part in enumerate(parts)
        ]
        yield "".join(escaped_parts), parts[1::2]


@lru_cache
def _compile_template(text: str, non_empty_fields: tuple[str, ...]) -> str:
    """Return a template as a format string, without the lines whose fields are all empty."""
    return "\n".join(line for line, fields in _parse_lines(text) if not fields or set(fields) & set(non_empty_fields))


@dataclass(frozen=True)
class Template:
    """A prompt with `{field}` placeholders. A line whose fields are all empty is omitted; other braces are literal.

    Args:
        name: Identifies the prompt in runs and error messages, such as `"emotion.v1"`.
        text: The prompt. Its fields may be `text`, `context`, `source` (the context, or else the text), `target`,
            `domain`, `labels`, `definitions`, `answers`, and any column of the table that does not reveal the label.

    Example:
        >>> Template("emotion.v1", "Which emotion does this post express? {text}").fields
        {'text'}
    """

    name: str
    text: str

    def __post_init__(self) -> None:
        if "label" in self.fields:
            raise InputError(f"The prompt {self.name} may not include the gold label. {{labels}} lists all labels.")
        if "image" in self.fields:
            raise InputError(f"Remove {{image}} from the prompt {self.name}: the image always precedes the text.")
        if not self.text.strip():
            raise InputError(f"The prompt {self.name} is empty.")

    @classmethod
    def read(cls, path: PathLike) -> Self:
        return cls(Path(path).name, read_text(Path(path)).strip())

    @property
    def version(self) -> str:
        return f"{self.name}@{compute_digest(self.text)[:8]}"

    @property
    def fields(self) -> set[str]:
        return {name for _, fields in _parse_lines(self.text) for name in fields}

    @property
    def column_fields(self) -> tuple[str, ...]:
        """The fields that name columns of the table, sorted."""
        return tuple(sorted(self.fields - set(FIELDS)))

    def substitute(self, name: str, text: str) -> Self:
        """Return this template with `text`, which may have fields of its own, in place of the field `name`."""
        return replace(
            self, text=_PLACEHOLDER.sub(lambda match: text if name in match.groups() else match[0], self.text)
        )

    def check_columns(self, posts: Posts) -> None:
        """Raise an `InputError` if a field names a column that `posts` lacks, or one that reveals a person's label."""
        try:
            for name in self.column_fields:
                check_field(posts, name)
        except InputError as error:
            raise InputError(f"The prompt {self.name}: {error}") from None

    def render(self, values: Mapping[str, str]) -> str:
        return _compile_template(self.text, tuple(filter(values.get, values))).format_map(values).strip()

    def render_posts(self, posts: Posts, answers: Sequence[str] = ()) -> Iterator[str]:
        """Yield the prompt for each post."""
        values = get_shared_values(posts.codebook, answers)
        columns = {name: posts.rows[name].tolist() for name in ("text", "context", "target")}
        columns["source"] = [context or text for context, text in zip(columns["context"], columns["text"], strict=True)]
        columns |= {name: read_field(posts, name).tolist() for name in self.column_fields}
        if any(label.examples for label in posts.codebook.labels.values()):
            columns["definitions"] = _list_definitions_with_examples(posts.codebook, columns["text"])
        for cells in zip(*columns.values(), strict=True):
            values.update(zip(columns, cells, strict=True))
            yield self.render(values)


def get_shared_values(codebook: Codebook, answers: Sequence[str] = ()) -> dict[str, str]:
    """Return the template fields that all posts share. The definitions have no examples."""
    return {
        "domain": codebook.domain,
        "labels": ", ".join(get_choices(codebook)),
        "definitions": _format_definitions(codebook, ()),
        "answers": ", ".join(answers),
    }


def _list_definitions_with_examples(codebook: Codebook, texts: list[str]) -> list[str]:
    """Return the definitions for each of `texts`, with every example but a copy of that text."""
    examples = {example: normalize_text(example) for label in codebook.labels.values() for example in label.examples}
    definitions = {
        omitted: _format_definitions(codebook, [example for example in examples if examples[example] != omitted])
        for omitted in (None, *examples.values())
    }
    return [definitions.get(normalize_text(text), definitions[None]) for text in texts]


def _format_definitions(codebook: Codebook, included_examples: Container[str]) -> str:
    lines = []
    for choice, name in get_choices(codebook).items():
        label = codebook.labels[name]
        lines.append(f"{'-' if choice == name else f'{choice}.'} {name}: {label.definition}".removesuffix(": "))
        lines += [f"  Example: {' '.join(text.split())}" for text in label.examples if text in included_examples]
    return "\n".join(lines)
