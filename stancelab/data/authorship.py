"""Read and write, through their stamps, who wrote the cells of loaded posts."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from stancelab.data import stamps
from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.fields import find_field_header
from stancelab.data.posts import Posts
from stancelab.data.provenance import ColumnProvenance, get_source_record, resolve_provenance
from stancelab.data.sidecar import Sidecar
from stancelab.utils.errors import InputError, format_list


def attach_provenance(posts: Posts, sidecar: Sidecar) -> Posts:
    """Return `posts` with their stamps verified, and each column's provenance from those and `sidecar`."""
    renames = stamps.find_renamed_columns(posts.table, posts.headers.get("label"))
    posts = posts.rename_headers(renames)
    verified = stamps.read_stamps(posts.table)
    unstamped = {
        header: replace(entry, signature="")
        for name, entry in sidecar.provenance.items()
        if (header := sidecar.find_header(posts.table, name))
        and not (entry.signature and header in verified)
        and sidecar.matches_column(posts.table, header)
    }
    posts = replace(
        posts,
        provenance={name: unstamped[header] for name, header in posts.headers.items() if header in unstamped},
        verified_stamps=verified,
        sources=sidecar.sources | {entry.key: entry for entry in sidecar.provenance.values() if entry.key},
    )
    for name in [name for name, header in posts.headers.items() if header in verified]:
        posts = update_provenance(posts, name)
    return posts


def update_provenance(posts: Posts, name: str) -> Posts:
    """Return `posts` with the provenance that the stamps of the column `name` give."""
    column_stamps, previous = posts.get_stamps(name), posts.provenance.get(name)
    is_stamped = column_stamps != ""
    filled_count = int(is_stamped.sum() + (posts.where(~is_stamped).get_column(name) != "").sum())
    unstamped = previous if previous and not previous.signature and filled_count else None
    entry = resolve_provenance(column_stamps, filled_count, posts.sources, unstamped)
    others = {other: value for other, value in posts.provenance.items() if other != name}
    return replace(posts, provenance=others | {name: entry} if entry else others)


def write_generated_cells(posts: Posts, name: str, rows: pd.Index, cells: pd.Series, cell_stamps: pd.Series) -> Posts:
    """Return `posts` with `cells` and their stamps in `rows` of the column `name`. Other `rows` are emptied."""

    def update_cells(header: str | None, values: pd.Series) -> pd.Series:
        column = posts.table[header].to_numpy(object, copy=True) if header in posts.table else [None] * len(posts.table)
        updated = pd.Series(column, posts.table.index, dtype=object)
        updated.loc[rows] = None
        updated.loc[values.index] = values
        return updated

    updated_posts = posts.with_columns({name: update_cells(posts.headers.get(name), cells)})
    header = updated_posts.headers[name]
    verified = posts.verified_stamps.get(header, pd.Series("", posts.table.index, dtype=object)).copy()
    verified.loc[rows] = ""
    verified.loc[cell_stamps.index] = cell_stamps
    if header in posts.verified_stamps or len(cell_stamps):
        stamp_header = stamps.get_stamp_header(posts.table, header)
        updated_posts = replace(
            updated_posts,
            table=updated_posts.table.assign(**{stamp_header: update_cells(stamp_header, cell_stamps)}),
            headers={normalize_header(stamp_header): stamp_header} | updated_posts.headers,
            verified_stamps=updated_posts.verified_stamps | {header: verified},
        )
    return update_provenance(updated_posts, name)


def add_results(posts: Posts, columns: dict[str, pd.Series], prediction_stamps: pd.Series) -> Posts:
    """Return `Posts.with_results` of `columns`, with the stamps of the cells of the column `prediction`."""
    posts = posts.with_results(columns)
    check_stamp_column(posts, "prediction")
    predictions = columns["prediction"]
    posts = write_generated_cells(posts, "prediction", posts.table.index, predictions, prediction_stamps)
    return replace(posts, table=posts.table.assign(**{posts.headers["prediction"]: predictions}))  # With its dtype.


def flag_label_matches(posts: Posts, cells: pd.Series, flags: list[int]) -> list[int]:
    """Return `flags` with `EQUALS_LABEL` added for each of the new `cells` that its row already has as its label."""
    matches = (posts.rows.loc[cells.index, "label"] == cells).tolist()
    flag = stamps.Flag.EQUALS_LABEL.value
    return [value | flag if is_match else value for value, is_match in zip(flags, matches, strict=True)]


def check_stamp_column(posts: Posts, name: str) -> None:
    """Raise an `InputError` if the header for the stamps of the column `name` belongs to a column of other data."""
    header = stamps.get_stamp_header(posts.table, posts.headers.get(name, name))
    if header in posts.table and posts.headers.get(name) not in posts.verified_stamps:
        cells = convert_to_text(posts.table[header])
        if cells.any() and not stamps.find_stamps(cells).any():
            raise InputError(f"stancelab records who wrote each {name} in the column {header!r}. Rename yours.")


def count_cell_sources(posts: Posts, name: str) -> list[tuple[ColumnProvenance, int]]:
    """Return the record of each source that wrote cells of the column `name`, with the number of those cells."""
    column_stamps = posts.get_stamps(name)
    counts = [
        (get_source_record(source, posts.sources), cell_count)
        for source, cell_count in stamps.count_sources(column_stamps).items()
    ]
    if (entry := posts.provenance.get(name)) and not entry.signature:
        counts.append((entry, int(((column_stamps == "") & (posts.get_column(name) != "")).sum())))
    return counts


def find_stale_cells(posts: Posts, name: str) -> pd.Series:
    """Return which cells of the column `name` were generated before an input of their prompt changed."""
    column_stamps = posts.get_stamps(name)
    fields = {field for source in stamps.count_sources(column_stamps) for field in source.columns}
    headers = {field: header for field in fields if (header := find_field_header(posts, field))}
    columns = {field: convert_to_text(posts.table[header]) for field, header in headers.items()}
    return stamps.find_stale_stamps(column_stamps, posts.rows, columns)


def find_corrected_cells(posts: Posts, name: str) -> pd.Series:
    """Return which cells of the column `name` were generated, and now have other content."""
    if (header := posts.headers.get(name.casefold(), "")) not in posts.verified_stamps:
        return pd.Series(False, posts.rows.index)
    stamp_cells = convert_to_text(posts.table.loc[posts.rows.index, stamps.get_stamp_header(posts.table, header)])
    return stamps.find_stamps(stamp_cells) & (posts.get_stamps(name) == "") & (posts.get_column(name) != "")


def find_generated_labels(posts: Posts) -> pd.Series:
    """Return which rows have a label that an LLM or a model wrote."""
    is_generated = pd.Series(False, posts.table.index)
    if header := posts.headers.get("label"):
        for matches in stamps.find_generated_labels(
            convert_to_text(posts.table[header]), header, posts.verified_stamps
        ):
            is_generated.loc[matches.index] |= matches != ""
    return is_generated.loc[posts.rows.index]


def list_provenance_warnings(posts: Posts, names: Iterable[str]) -> list[str]:
    """Return warnings about those of the columns `names` that have stale cells or several sources."""
    warnings = []
    for name in (name for name in names if posts.headers.get(name) in posts.verified_stamps):
        if row_numbers := posts.rows.loc[find_stale_cells(posts, name), "row"].tolist():
            warnings.append(
                f"{len(row_numbers):,} {name} cell(s) were generated before their post changed: "
                f"row {format_list(row_numbers)}; `stancelab generate` updates them"
            )
        sources = {source.key: source.name for source in stamps.count_sources(posts.get_stamps(name))}
        if len(sources) > 1:
            warnings.append(
                f"the column {name!r} mixes {len(sources)} LLMs or prompts ({format_list([*sources.values()])}), "
                "so none is recorded for it; `stancelab generate` makes it uniform"
            )
    return warnings
