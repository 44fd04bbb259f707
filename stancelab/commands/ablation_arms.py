"""The arms of an ablation: the variants of a model that a factor defines, and the controls for CoT."""

import logging
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin

import pandas as pd

from stancelab.data import Posts
from stancelab.data.cells import normalize_header
from stancelab.data.columns import RATIONALE_COLUMN, list_declared_columns
from stancelab.data.provenance import get_task_name
from stancelab.data.verdicts import NO_VERDICT, VerdictParser
from stancelab.fusion.derived_inputs import derive_verdicts
from stancelab.fusion.spec import ModelSpec
from stancelab.utils.errors import InputError, format_list, format_unknown_name

logger = logging.getLogger(__name__)

COT_FACTOR = "cot"
NON_ABLATABLE_COLUMNS = ("text", "image", "target", "label", "split")

type Arms = dict[str, ModelSpec]
"""The model of each arm, by the arm's title."""


def resolve_factor_column(spec: ModelSpec, posts: Posts, factor: str) -> str | None:
    """Return the name of the column that `factor` names by its name or its header, or None if it names a setting."""
    name = normalize_header(factor)
    matches = [column for column, header in posts.headers.items() if name in (column, normalize_header(header))]
    if inputs := [column for column in spec.use if column in matches]:
        return name if name in inputs else inputs[0]
    setting_names = spec.definition.settings_class.model_fields
    if factor.partition("=")[0] in setting_names:
        return None
    if name == COT_FACTOR:
        return _resolve_cot_column(spec, posts)
    if roles := [column for column in matches if column in NON_ABLATABLE_COLUMNS]:
        raise InputError(
            f"--factor {factor} is the {roles[0]} of each post, which is not an optional input. "
            "To measure a modality, use --factor images with auto, or compare the models text, image and concat."
        )
    if not matches and name not in list_declared_columns():
        names = dict.fromkeys([COT_FACTOR, *list_declared_columns(), *posts.headers, *setting_names])
        raise InputError(format_unknown_name("factor", factor, names))
    return name if name in matches or not matches else matches[0]


def _list_cot_candidates(spec: ModelSpec, posts: Posts) -> list[str]:
    """Return the inputs that may hold reasoning: a rationale, and any column that no other task declares or wrote."""
    other_tasks = set(list_declared_columns()) - {RATIONALE_COLUMN.name}
    return [name for name in spec.use if get_task_name(name, posts.provenance) not in other_tasks]


def _resolve_cot_column(spec: ModelSpec, posts: Posts) -> str:
    """Return the rationale that the model reads or, if it reads none, the one that the table has."""
    candidates = _list_cot_candidates(spec, posts)
    rationales = [name for name in candidates if RATIONALE_COLUMN.name in get_task_name(name, posts.provenance)]
    if not rationales and not posts.has_column(RATIONALE_COLUMN.name):
        rationales = [COT_FACTOR] if posts.has_column(COT_FACTOR) else candidates
    if not rationales or RATIONALE_COLUMN.name in rationales:
        return RATIONALE_COLUMN.name
    if len(rationales) > 1:
        raise InputError(f"--factor cot could mean any of {format_list(rationales)}. Pass one of them as --factor.")
    return rationales[0]


def create_arms(spec: ModelSpec, posts: Posts, factor: str, column: str | None) -> Arms:
    """Return the arms of `factor`, which names `column` or a setting. The first is the reference for the others."""
    if column is None:
        setting_name, _, value = factor.partition("=")
        return _create_setting_arms(spec, setting_name, value)
    header = posts.headers.get(column, column)
    other_columns = [name for name in spec.use if posts.headers.get(name, name) != header]
    without_column = _create_variant(spec, other_columns)
    is_only_cot = normalize_header(header) == RATIONALE_COLUMN.name and not _list_cot_candidates(without_column, posts)
    title = "CoT" if is_only_cot else header
    return {f"with {title}": _create_variant(spec, [*other_columns, column]), f"without {title}": without_column}


def _create_setting_arms(spec: ModelSpec, name: str, value: str) -> Arms:
    annotation, current_value = type(spec.settings).model_fields[name].annotation, getattr(spec.settings, name)
    values_by_title: dict[str, Any]
    if value:
        values_by_title = {f"{name}={current_value}": current_value, f"{name}={value}": value}
    elif annotation is bool:
        values_by_title = {f"with {name}": True, f"without {name}": False}
    elif get_origin(annotation) is Literal:
        values_by_title = {f"{name}={choice}": choice for choice in (current_value, *get_args(annotation))}
    else:
        raise InputError(
            f"The setting {name} is not a boolean or a choice, so it needs a value: --factor {name}=VALUE."
        )
    arms = {title: _create_variant(spec, spec.use, {name: arm_value}) for title, arm_value in values_by_title.items()}
    reference, *others = arms.values()
    if all(other == reference for other in others):
        raise InputError(f"{name} is already {current_value}, so there is nothing to compare.")
    return arms


def _create_variant(spec: ModelSpec, use: Iterable[str], overrides: dict[str, Any] | None = None) -> ModelSpec:
    return ModelSpec.create(spec.model, use, spec.settings.model_dump() | (overrides or {}), spec.protocol)


def create_control_arms(spec: ModelSpec, posts: Posts, column: str) -> tuple[Arms, Posts]:
    """Return variants of `spec` that read a control column instead of `column`, and the posts with those columns."""
    header, arms, columns = posts.headers[column], {}, {}
    titles = {
        "shuffled": f"another post's {header}",
        "verdict": "the verdict alone",
        "masked": f"the {header} with its verdict masked",
    }
    for kind, cells in build_control_columns(posts, column).items():
        control_name = f"{column}_{kind}"
        while control_name in spec.use or posts.has_column(control_name):
            control_name += "_control"
        columns[control_name] = cells
        arms[titles[kind]] = replace(spec, use=tuple(control_name if name == column else name for name in spec.use))
    return arms, posts.with_columns(columns)


def build_control_columns(posts: Posts, column: str) -> dict[str, pd.Series]:
    """Build the cells of each kind of control from `column`. None depends on a gold label, and empty cells stay so."""
    posts.codebook.require_descriptions()
    header, cells = posts.headers[column], posts.get_column(column)
    verdicts = pd.Series(derive_verdicts(posts, column), cells.index)
    if not (verdict_count := (~verdicts.isin([NO_VERDICT, ""])).sum()):
        raise InputError(f"No {header} names a label, so there is no verdict for --controls to isolate or mask.")
    logger.info(f"{verdict_count:,} of {len(verdicts):,} cells of {header} have a readable verdict.")
    return {
        "shuffled": cells.groupby([posts.rows["split"], posts.rows["target"]]).transform(_derange_rationales),
        "verdict": verdicts,
        "masked": cells.map(VerdictParser(posts.codebook).mask),
    }


def _derange_rationales(rationales: pd.Series) -> pd.Series:
    """Apply a cyclic permutation to the distinct rationales, so that no duplicate of a post gets its own."""
    cycle = sorted(set(rationales) - {""})
    random.Random(0).shuffle(cycle)
    successors = [*cycle[1:], cycle[0]] if len(cycle) > 1 else ["No rationale."] * len(cycle)
    return rationales.map(dict(zip(cycle, successors, strict=True)) | {"": ""})
