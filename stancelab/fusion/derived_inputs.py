"""The inputs that `auto` derives from a table. They are part of a training's key, so they need no torch."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from stancelab.data import Codebook, Posts
from stancelab.data.identity import get_group_ids
from stancelab.data.provenance import get_task_name
from stancelab.data.verdicts import VerdictParser


def list_verdict_sources(posts: Posts, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` whose verdict is an input of its own."""
    names = columns if posts.codebook.is_self_describing else []
    return [name for name in names if get_task_name(name, posts.provenance).startswith("rationale")]


def derive_verdicts(posts: Posts, column: str) -> list[str]:
    """Return the verdict of each cell of `column`, without its reasoning. An empty cell stays empty."""
    parser, cells = VerdictParser(posts.codebook), posts.get_column(column).tolist()
    verdicts = {cell: cell and parser.format_verdict(cell) for cell in set(cells)}
    return [verdicts[cell] for cell in cells]


def describe_derived_inputs(posts: Posts, columns: Sequence[str]) -> dict[str, Any]:
    """Return the groups and the verdicts by name, unless they follow from the posts, `columns` and the label names."""
    inputs: dict[str, Any] = {}
    if posts.rows["group"].any():
        group_ids = [get_group_ids(posts.select_labelled(split).rows) for split in ("train", "dev")]
        inputs["groups"] = pd.factorize(pd.concat(group_ids))[0].tolist()
    has_word_labels = Codebook(labels=dict.fromkeys(posts.codebook.names, "")).is_self_describing
    for column in list_verdict_sources(posts, columns):
        verdicts = derive_verdicts(posts, column)
        if not (has_word_labels and all(map(str.endswith, posts.get_column(column), verdicts, strict=True))):
            inputs[f"verdicts in {column}"] = verdicts
    return inputs
