"""Load `Posts` from files, a benchmark or a DataFrame."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Never, TypedDict

import pandas as pd

from stancelab.data import images, normalization, splits
from stancelab.data.authorship import attach_provenance
from stancelab.data.cells import normalize_header
from stancelab.data.codebook import Codebook
from stancelab.data.columns import list_declared_columns
from stancelab.data.concatenation import concatenate_sources
from stancelab.data.derived_columns import check_text_columns, join_text_columns, list_targets, repeat_for_targets
from stancelab.data.file_lists import is_glob_pattern, list_table_files
from stancelab.data.image_paths import resolve_image_path
from stancelab.data.image_patterns import find_image_paths
from stancelab.data.layout import check_text_column
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.data.posts import Posts
from stancelab.data.sources import Source, extract_embedded_images, is_benchmark, read_source
from stancelab.data.validation import list_table_warnings
from stancelab.utils.errors import InputError, format_unknown_name, get_by_name, split_names, validate_fields
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)

type Data = PathLike | Sequence[PathLike] | pd.DataFrame | Posts
type CodebookSource = PathLike | Codebook | Mapping[str, Any]


class DataOptions(TypedDict, total=False):
    """The keyword arguments of `load`, which every function that reads a table accepts too."""

    target: str | Sequence[str] | None
    text_columns: str | Sequence[str] | None
    image_pattern: str | None
    line_break: str | None
    codebook: CodebookSource | None
    columns: Mapping[str, str | None] | None
    split: str | None
    limit: int | None
    split_seed: int
    encoding: str | None


def load(
    data: Data,
    *,
    target: str | Sequence[str] | None = None,
    text_columns: str | Sequence[str] | None = None,
    image_pattern: str | None = None,
    line_break: str | None = None,
    codebook: CodebookSource | None = None,
    columns: Mapping[str, str | None] | None = None,
    split: str | None = None,
    limit: int | None = None,
    split_seed: int = 0,
    encoding: str | None = None,
    warn: bool = True,
    require_posts: bool = True,
    find_leaks: bool = True,
    **unknown_options: Never,
) -> Posts:
    """Read a table of posts.

    The codebook and the splits are derived from the whole table, before `split` and `limit` select rows.

    Args:
        data: A table file, a glob pattern, a list of those, a benchmark such as `"multiclimate"` or `"mmsd:DIR"`, a
            DataFrame, or loaded posts. A pattern or a list adds the column `source_file`. Image paths are relative to
            each row's file or, in a DataFrame, to the working directory.
        target: The target of rows that have none. With a list, each such row is repeated for each target.
        text_columns: The columns to join into the text, one per line, such as `"title,body"`.
        image_pattern: The path of each row's image, with `{column}` placeholders and `*` wildcards, such as
            `"img/{id}.*"`. A cell that is a URL stands for its last part. A row that matches no file has no image.
        line_break: A marker in the text that stands for a newline, such as `"<br>"`.
        codebook: A TOML file, a bundled codebook's name, a `Codebook`, or its fields. By default, the table's sidecar
            or its labels define it.
        columns: The table's header for a standard column, such as `{"text": "tweet"}`. With
            `{"target": None}`, a column named `target` is not used as the target.
        split: The splits to select, such as `"dev,test"`.
        limit: The number of rows to select, in a deterministic sample that is stratified by split.
        split_seed: The seed for assigning splits that the table does not specify.
        encoding: The encoding of a text file. By default, it is UTF-8, UTF-16 or Windows-1252.
        warn: Whether to log warnings about likely mistakes, such as a misspelled label.
        require_posts: Whether the table needs a text or an image column. A table of ratings has neither.
        find_leaks: Whether `rows` must have `text_id`, `image_id` and `is_leaked`, which training and evaluation need.
        **unknown_options: Any other keyword raises an `InputError` that suggests the nearest option.

    Returns:
        The posts, which every command accepts in place of a table.

    Raises:
        InputError: If the table cannot be read, or an argument is invalid.

    Example:
        >>> posts = stancelab.load("posts.csv", target="trams", columns={"text": "tweet"})
        >>> posts.rows["split"].value_counts()
    """
    _check_arguments(data, columns, unknown_options)
    if isinstance(data, Posts):
        if target or codebook or columns or text_columns or image_pattern or line_break:
            raise InputError("These posts are loaded already. Pass every option but split and limit to load().")
        return _select_rows(data, split, limit)

    columns, text_names, targets = (
        _normalize_roles(columns or {}),
        split_names(text_columns or []),
        list_targets(target),
    )
    source = _read_data(data, columns, text_names, encoding)
    source, columns = _derive_columns(source, columns, text_names, image_pattern, line_break)
    headers = normalization.resolve_headers(source.name, source.table, columns)
    if require_posts:
        normalization.check_post_columns(source.name, source.table, headers)
    check_text_column(source.name, source.table, headers.get("text"), is_selected="text" in columns)
    check_text_columns(text_names, headers)
    source = extract_embedded_images(source, headers.get("image"))
    if len(targets) > 1:
        source, headers["target"] = repeat_for_targets(source, headers, targets)

    rows = normalization.extract_rows(source.table, headers)
    codebook = _resolve_codebook(codebook, source).with_inferred_labels(rows["label"])
    rows = _standardize_rows(rows, source, codebook, targets)
    if find_leaks or not splits.has_complete_splits(rows):
        rows = splits.assign_splits(rows, split_seed)
    table = source.table.reset_index(drop=True)
    posts = Posts(
        source.name,
        table,
        rows,
        headers,
        codebook,
        frame=source.frame,
        source_file=source.file,
        input_paths=source.paths,
    )
    posts = attach_provenance(posts, source.sidecar)
    if warn:
        for warning in list_table_warnings(posts):
            logger.warning(f"{warning}.")
    return _select_rows(posts, split, limit)


def _check_arguments(data: object, columns: object, unknown_options: Mapping[str, object]) -> None:
    if unknown_options:
        message = format_unknown_name("option", next(iter(unknown_options)), DataOptions.__annotations__)
        raise InputError(f"{message} Pass a model's settings as settings={{...}}.")
    is_path_list = isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)
    if not is_path_list and not isinstance(data, str | os.PathLike | pd.DataFrame | Posts):
        raise InputError(
            f"data must be a DataFrame, the path of a file or a list of paths, not a {type(data).__name__}."
        )
    if not isinstance(columns, Mapping | None):
        raise InputError(f'columns must be a dict, such as {{"text": "tweet"}}, not a {type(columns).__name__}.')


def _normalize_roles(columns: Mapping[str, str | None]) -> dict[str, str]:
    """Return `columns` with lower-case roles, and an empty header for a role to ignore."""
    headers: dict[str, str] = {}
    for name, value in columns.items():
        role, header = name.casefold(), "" if value is None else str(value)
        if role not in STANDARD_COLUMNS and role not in list_declared_columns():
            roles = dict.fromkeys([*STANDARD_COLUMNS, *list_declared_columns()])
            raise InputError(format_unknown_name("column role", role, roles))
        if headers.setdefault(role, header) != header:
            raise InputError(f"columns maps {role!r} to both {headers[role]!r} and {header!r}.")
    return headers


def _read_data(
    data: PathLike | Sequence[PathLike] | pd.DataFrame,
    columns: dict[str, str],
    text_names: list[str],
    encoding: str | None,
) -> Source:
    expected_columns = {*STANDARD_COLUMNS, *map(normalize_header, [*columns.values(), *text_names])}
    if isinstance(data, str | os.PathLike) and is_glob_pattern(data) and not is_benchmark(data):
        data = [data]
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        source = read_source(data, expected_columns, encoding)
    elif benchmarks := list(filter(is_benchmark, data)):
        raise InputError(f"The benchmark {benchmarks[0]} must be the only DATA, and not an item of a list.")
    else:
        sources = {name: read_source(path, expected_columns, encoding) for name, path in list_table_files(data).items()}
        source = concatenate_sources(sources, columns, text_names)
    if source.table.empty:
        raise InputError(f"{source.name} has no rows.")
    return source


def _derive_columns(
    source: Source, columns: dict[str, str], text_names: list[str], image_pattern: str | None, line_break: str | None
) -> tuple[Source, dict[str, str]]:
    """Add the text and the image columns that the options describe. Return the stored and the chosen headers too."""
    for role, option, value in (("text", "--text-columns", text_names), ("image", "--image-pattern", image_pattern)):
        if value and role in columns:
            raise InputError(f"{option} and --column {role}=NAME both set the {role}. Pass only one of them.")
    columns = {role: name for role, name in source.sidecar.headers.items() if name in ("", *source.table)} | columns
    if text_names or line_break:
        texts = join_text_columns(source, text_names or [columns.get("text", "text")], line_break)
        source, columns["text"] = source.add_column("text", texts)
    if image_pattern:
        source, columns["image"] = source.add_column("image", find_image_paths(source, image_pattern))
    return source, columns


def _standardize_rows(rows: pd.DataFrame, source: Source, codebook: Codebook, targets: list[str]) -> pd.DataFrame:
    """Give labels, splits and targets one spelling, resolve and hash the images, and add each row's key."""
    rows["label"] = normalization.standardize_values(rows, "label", codebook.spellings)
    rows["split"] = normalization.standardize_values(rows, "split", splits.SPLIT_SPELLINGS)
    rows["target"] = normalization.standardize_targets(rows["target"], targets)
    image_paths = list(map(resolve_image_path, rows["image"].tolist(), source.image_directories, strict=True))
    rows["image"] = pd.Series(image_paths, dtype=object)
    digests = images.compute_image_digests(image_paths)
    rows["image_digest"] = pd.Series([digests.get(path, "") for path in image_paths], dtype=object)
    rows["key"] = pd.Series(normalization.compute_row_keys(rows), dtype=object)
    return rows


def _resolve_codebook(codebook: CodebookSource | None, source: Source) -> Codebook:
    match codebook:
        case None:
            return validate_fields(Codebook, source.sidecar.codebook_fields, f"The codebook of {source.name}")
        case Codebook():
            return codebook
        case Mapping():
            return validate_fields(Codebook, codebook, "The codebook")
        case _:
            return Codebook.read(codebook)


def _select_rows(posts: Posts, split: str | None, limit: int | None) -> Posts:
    if split:
        selected_splits = [get_by_name("split", name.casefold(), splits.SPLIT_SPELLINGS) for name in split_names(split)]
        posts = posts.where(posts.rows["split"].isin(selected_splits))
        if not len(posts):
            raise InputError(f"{posts.name} has no rows in the split {split!r}.")
    if limit is not None:
        if limit < 1:
            raise InputError(f"--limit must be at least 1, not {limit}.")
        if limit < len(posts):
            is_sampled = posts.rows.index.to_series().isin(splits.sample_rows(posts.rows, limit).index)
            posts = replace(posts.where(is_sampled), limit=limit)
    return posts
