"""Record which LLM and which prompt generated a column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from stancelab.data.columns import ColumnSpec, get_column_spec, list_declared_columns
from stancelab.data.stamps import CellSource, count_sources
from stancelab.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    """Hold the task that wrote a column, whatever that column is named. The attributes are those of `Task`."""

    name: str
    required_inputs: tuple[str, ...] = ()
    uses_image: bool = True
    answers: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "name": self.name,
            "required_inputs": list(self.required_inputs),
            "uses_image": self.uses_image,
            "answers": list(self.answers),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the result of `to_dict`."""
        return cls(
            name=str(stored["name"]),
            required_inputs=tuple(name for name in ("text", "context", "image") if name in stored["required_inputs"]),
            uses_image=bool(stored["uses_image"]),
            answers=tuple(map(str, stored["answers"])),
        )


@dataclass(frozen=True, kw_only=True)
class ColumnProvenance:
    """Hold what is needed to generate a column again, and what generating it cost.

    Args:
        llm_settings: The LLM's `name`, with those of its settings that affect replies and are not at their defaults.
        prompt_name: The name of the prompt template, usually its file name.
        prompt_text: The text of the prompt template. It is empty if only the stamps, and no sidecar, were available.
        prompt_tokens: The prompt tokens of all the column's requests.
        completion_tokens: The completion tokens of all the column's replies.
        tokens_per_post: The mean number of prompt and completion tokens for one row.
        signature: The `CellSource.signature` of most of the column's stamps, or empty if it had none.
        other_cell_count: The number of the column's cells that a person typed or corrected.
        fewshot_count: The number of labelled examples that preceded each prompt.
        task: The task, or None for predictions and in a table from a version that did not record it.
    """

    llm_settings: dict[str, Any]
    prompt_name: str
    prompt_text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_per_post: float = 0.0
    signature: str = ""
    other_cell_count: int = 0
    fewshot_count: int = 0
    task: TaskRecord | None = None

    @property
    def task_name(self) -> str:
        """The name of the task, or empty if it is unknown."""
        return self.task.name if self.task else ""

    @property
    def key(self) -> str:
        """The `CellSource.key` of the column's stamps, or empty if it had none."""
        return self.signature.rpartition("-")[0]

    @property
    def llm_name(self) -> str:
        """The LLM, as `ENGINE:MODEL`."""
        return str(self.llm_settings["name"])

    def describe(self) -> str:
        """Return the LLM and, if they are known, the prompt's name and its number of examples."""
        prompt = f"{self.fewshot_count}-shot prompt" if self.fewshot_count else "prompt"
        return f"{self.llm_name} with the {prompt} {self.prompt_name}" if self.prompt_name else self.llm_name

    def describe_difference(self, other: ColumnProvenance) -> str:
        """Return what distinguishes this from `other`, such as `another LLM`, or "" if nothing is known to."""
        differences = {"another LLM": self.llm_name != other.llm_name}
        if self.prompt_text and other.prompt_text:
            differences["another prompt"] = self.prompt_text != other.prompt_text
            differences["other LLM settings"] = self.llm_settings | {"name": ""} != other.llm_settings | {"name": ""}
        if self.signature and other.signature:
            kinds = ("another LLM", "another prompt or other LLM settings", "another codebook")
            digests = zip(kinds, self.signature.split("-"), other.signature.split("-"), strict=False)
            differences |= {kind: digest != other_digest for kind, digest, other_digest in digests}
        return next(filter(differences.get, differences), "")

    def to_dict(self) -> dict[str, Any]:
        """Return the form that sidecar files and runs store."""
        stored = {
            "llm": dict(self.llm_settings),
            "prompt": {"name": self.prompt_name, "text": self.prompt_text},
            "tokens": {"prompt": self.prompt_tokens, "reply": self.completion_tokens},
            "tokens_per_post": self.tokens_per_post,
        }
        optional_fields = {
            "signature": self.signature,
            "other_cells": self.other_cell_count,
            "fewshot": self.fewshot_count,
            "task": self.task and self.task.to_dict(),
        }
        return stored | {key: value for key, value in optional_fields.items() if value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the result of `to_dict`. Token counts that are absent are 0."""
        token_counts = stored.get("tokens", {})
        return cls(
            llm_settings=dict(stored["llm"]),
            prompt_name=stored["prompt"]["name"],
            prompt_text=stored["prompt"]["text"],
            prompt_tokens=token_counts.get("prompt", 0),
            completion_tokens=token_counts.get("reply", 0),
            tokens_per_post=stored.get("tokens_per_post", 0.0),
            signature=str(stored.get("signature", "")),
            other_cell_count=stored.get("other_cells", 0),
            fewshot_count=stored.get("fewshot", 0),
            task=TaskRecord.from_dict(stored["task"]) if "task" in stored else None,
        )


def get_task_name(column: str, provenance: Mapping[str, ColumnProvenance]) -> str:
    """Return the name of the task that wrote `column`. That is `column` if a task declares it, or none is recorded."""
    task_name = provenance[column].task_name if column in provenance else ""
    return task_name if task_name and column not in list_declared_columns() else column


def resolve_column_spec(column: str, provenance: Mapping[str, ColumnProvenance]) -> ColumnSpec:
    """Return the spec of `column`, which is that of its task even if it has another name."""
    if (task_name := get_task_name(column, provenance)) != column and (task := provenance[column].task):
        return replace(get_column_spec(task_name), name=column, required_inputs=task.required_inputs)
    return get_column_spec(column)


def get_source_record(source: CellSource, sources: Mapping[str, ColumnProvenance]) -> ColumnProvenance:
    """Return the record of `source` among `sources`, or else one that has only what its stamps say."""
    record = sources.get(source.key) or ColumnProvenance(
        llm_settings={"name": source.name}, prompt_name="", prompt_text=""
    )
    return replace(record, signature=source.signature)


def resolve_provenance(
    stamps: pd.Series, filled_count: int, sources: Mapping[str, ColumnProvenance], unstamped: ColumnProvenance | None
) -> ColumnProvenance | None:
    """Return a column's provenance, or None unless one LLM and prompt wrote all its generated cells, and half of all.

    Args:
        stamps: The column's verified stamps.
        filled_count: The number of its cells that are not empty.
        sources: The known records, by `CellSource.key`.
        unstamped: The record of its cells that have no stamp, if there is one.
    """
    counts = count_sources(stamps)
    if not counts:
        return unstamped
    if len({source.key for source in counts}) > 1:
        return None
    source, other_count = next(iter(counts)), filled_count - sum(counts.values())
    record = get_source_record(source, sources)
    if unstamped and other_count:
        is_same_source = (unstamped.llm_settings, unstamped.prompt_text) == (record.llm_settings, record.prompt_text)
        return replace(unstamped, signature="") if is_same_source else None
    if 2 * other_count > filled_count:
        return None
    return replace(record, other_cell_count=other_count)


def serialize_provenance(provenance: Mapping[str, ColumnProvenance]) -> dict[str, Any]:
    """Return the stored form of every column's provenance, which is the value of an `origins` key."""
    return {column: entry.to_dict() for column, entry in provenance.items()}


def parse_provenance(stored: Mapping[str, Any], source: object = "the table") -> dict[str, ColumnProvenance]:
    """Parse the result of `serialize_provenance`. `source` names its file in the error message."""
    try:
        return {column: ColumnProvenance.from_dict(entry) for column, entry in stored.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the `origins` of {source}: {error!r}.") from None
