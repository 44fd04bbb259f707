"""The record of how a sample was drawn. It is kept apart from the sheet, because it would reveal machine labels."""

import re
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from stancelab.data.codebook import Codebook
from stancelab.data.identity import compute_post_digests, normalize_text
from stancelab.utils.errors import InputError, validate_fields
from stancelab.utils.files import PathLike, compute_digest, read_json, write_json

DESIGN_FORMAT = 1
DESIGNS_DIRECTORY = "samples"
ITEM_PATTERN = re.compile(r"(s[0-9a-f]{8})-(\d+)")
"""A sheet's item code: the design's ID and the post's position. Its letter keeps it from being read as a number."""


def compute_unit_digests(rows: pd.DataFrame) -> pd.Series:
    """Return a digest of each row's post, target and context. Rows that share it are drawn and labelled together."""
    pairs = zip(compute_post_digests(rows), rows["context"].tolist(), strict=True)
    digests = [compute_digest([post, normalize_text(context)]) if context else post for post, context in pairs]
    return pd.Series([digest[:16] for digest in digests], rows.index, dtype=object)


class SampleDesign(BaseModel):
    """A drawn sample.

    Attributes:
        description: The method and the seed, in words.
        codebook: The labels that the sheet offers.
        inclusion_probabilities: The probability of each post in the population, by `compute_unit_digests`.
        drawn_posts: The digests of the posts in the sheet, in its order.
    """

    model_config = ConfigDict(validate_by_name=True)

    description: str = Field(alias="description")
    codebook: Codebook = Field(alias="codebook")
    inclusion_probabilities: dict[str, float] = Field(alias="inclusion_probabilities")
    drawn_posts: list[str] = Field(alias="drawn_posts")

    @cached_property
    def id(self) -> str:
        return f"s{compute_digest([self.description, sorted(self.inclusion_probabilities), self.drawn_posts])[:8]}"

    def list_items(self) -> list[str]:
        """Return the item code of each of `drawn_posts`."""
        width = len(str(len(self.drawn_posts)))
        return [f"{self.id}-{position:0{width}}" for position in range(1, len(self.drawn_posts) + 1)]

    def write(self, runs: PathLike) -> Path:
        """Write the record under the directory `runs`, and return its path."""
        path = _get_design_path(runs, self.id)
        write_json(path, {"format": DESIGN_FORMAT} | self.model_dump(by_alias=True))
        return path

    @classmethod
    def read(cls, runs: PathLike, design_id: str) -> Self:
        """Read the record that `write` stored under `runs`."""
        if not (path := _get_design_path(runs, design_id)).is_file():
            raise InputError(
                f"There is no {path}, in which `sample` recorded the inclusion probabilities. "
                "If the sheet was drawn from this table, set --runs to the directory that `sample` used, or repeat "
                "that command with another --out."
            )
        return validate_fields(cls, read_json(path, DESIGN_FORMAT), str(path))


def _get_design_path(runs: PathLike, design_id: str) -> Path:
    return Path(runs).expanduser() / DESIGNS_DIRECTORY / f"{design_id}.json"
