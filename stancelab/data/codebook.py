"""Define the labels, their meanings, and the spellings that count as each."""

import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from stancelab.utils.errors import InputError, format_list, validate_fields
from stancelab.utils.files import PathLike, read_toml

MAX_LABEL_COUNT = 100
DEFAULT_CODEBOOK_NAME = "stance"
BUNDLED_CODEBOOK_DIRECTORY = Path(__file__).parent / "codebooks"
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def normalize_label(label: str) -> str:
    """Return the form in which two spellings are equal, such as `" Favor"` and `"favor"`, or `"1.0"` and `"1"`."""
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFC", label).split())).casefold()


def find_most_common_spellings(cells: Iterable[str]) -> dict[str, str]:
    """Return the most common spelling of each normalized value in `cells`. Numbers get their normalized form."""
    counts = Counter[str]()
    for cell, count in Counter(cells).items():
        if cell.strip():
            counts[" ".join(cell.split())] += count
    spellings: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        normalized = normalize_label(cell)
        spellings.setdefault(normalized, normalized if _NUMBER.fullmatch(cell) else cell)
    return spellings


def find_bundled_codebook(name: PathLike) -> Path | None:
    """Return the file of the bundled codebook `name`, or None if there is none."""
    path = BUNDLED_CODEBOOK_DIRECTORY / f"{name}.toml"
    return path if path.is_file() else None


class Label(BaseModel):
    """What a label means, and how it may be written.

    Attributes:
        definition: The meaning of the label, which prompts include.
        spellings: The spellings other than its name that count as it.
        examples: Posts that have the label, which prompts list under its definition.
        hypothesis: A sentence that is true of a post with the label, for an NLI model. It may contain `{target}`.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    definition: str = ""
    spellings: list[str] = []
    # Dumps are hashed, so these fields are omitted at their defaults to keep the digests of codebooks without them.
    examples: list[str] = Field([], exclude_if=operator.not_)
    hypothesis: str = Field("", exclude_if=operator.not_)

    @field_validator("examples")
    @classmethod
    def _check_examples(cls, examples: list[str]) -> list[str]:
        if not all(example.strip() for example in examples):
            raise ValueError("an example is blank")
        return examples

    @field_validator("hypothesis")
    @classmethod
    def _check_hypothesis(cls, hypothesis: str) -> str:
        if re.search("[{}]", hypothesis.replace("{target}", "")):
            raise ValueError(f"{hypothesis!r} has braces other than those of {{target}}, which is its only field")
        return hypothesis.strip()


def _expand_definition(value: Any) -> Any:
    return {"definition": value} if isinstance(value, str) else value


class Codebook(BaseModel):
    """The labels of a table.

    Args:
        labels: Each label's name, with its definition or a dict of `definition`, `spellings`, `examples` and
            `hypothesis`.
        domain: The subject of the posts, which prompts may mention.
        inferred: Whether the labels were taken from a table instead of being declared.

    Example:
        >>> Codebook(labels={"favor": "wants the target", "against": {"spellings": ["con"]}}).names
        ['favor', 'against']
    """

    model_config = ConfigDict(extra="forbid")

    labels: dict[str, Annotated[Label, BeforeValidator(_expand_definition)]] = Field({}, max_length=MAX_LABEL_COUNT)
    domain: str = ""
    inferred: bool = False

    @model_validator(mode="after")
    def _check_spellings(self) -> Self:
        for name, label in self.labels.items():
            for spelling in (name, *label.spellings):
                if not spelling.strip():
                    raise ValueError(f"the label {name!r} has a blank name or spelling")
                if (other_name := self.spellings[normalize_label(spelling)]) != name:
                    raise ValueError(f"{spelling!r} is a spelling of both {name!r} and {other_name!r}")
        return self

    @classmethod
    def read(cls, source: PathLike) -> Self:
        """Read the TOML file `source` or, if there is no such file, the bundled codebook of that name."""
        path = Path(source) if Path(source).is_file() else find_bundled_codebook(source) or Path(source)
        return validate_fields(cls, read_toml(path), str(source))

    @classmethod
    def read_bundled(cls, name: str) -> Self:
        """Read the bundled codebook `name`, even if the working directory has a file of that name."""
        return cls.read(BUNDLED_CODEBOOK_DIRECTORY / f"{name}.toml")

    def with_inferred_labels(self, cells: Iterable[str]) -> Codebook:
        """Return this codebook or, if it has no labels, one with those in `cells` in their most common spellings."""
        if self.labels:
            return self
        spellings = find_most_common_spellings(cells)
        if len(spellings) > MAX_LABEL_COUNT:
            raise InputError(
                f"The label column has {len(spellings):,} different values, and the limit is {MAX_LABEL_COUNT}. "
                "If it is the wrong column, select another with --column label=NAME."
            )
        labels = {spellings[normalized]: Label() for normalized in sorted(spellings)}
        return Codebook(labels=labels, domain=self.domain, inferred=True)

    @property
    def names(self) -> list[str]:
        """The names of the labels, in order."""
        return list(self.labels)

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The label's name for each accepted, normalized spelling."""
        return {
            normalize_label(spelling): name
            for name, label in self.labels.items()
            for spelling in (name, *label.spellings)
        }

    @property
    def is_self_describing(self) -> bool:
        """Whether there are several labels, and each is a word or has a definition, so that an LLM can choose one."""
        return len(self.labels) > 1 and all(
            label.definition or not _NUMBER.fullmatch(name) for name, label in self.labels.items()
        )

    def require_descriptions(self) -> None:
        """Raise an `InputError` unless the codebook is self-describing."""
        if not self.is_self_describing:
            actual = f"the labels are {format_list(self.names)}" if self.labels else "the table has no labels"
            raise InputError(
                f"An LLM verdict needs two or more labels that are words or have definitions, but {actual}. "
                "Pass a codebook with --codebook FILE."
            )
