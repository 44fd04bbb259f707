"""A loaded table of posts: the user's own columns, and a normalized view of the standard ones."""

import logging
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Self

import pandas as pd

from stancelab.data import images, stamps
from stancelab.data.backups import SourceFile, write_with_backup
from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.codebook import Codebook, normalize_label
from stancelab.data.columns import list_declared_columns
from stancelab.data.identity import match_targets
from stancelab.data.image_paths import rebase_image_paths
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.data.provenance import ColumnProvenance, resolve_column_spec
from stancelab.data.sidecar import SIDECAR_ATTRIBUTE, Sidecar, sample_columns
from stancelab.utils.errors import InputError, format_list, format_unknown_name
from stancelab.utils.files import compute_digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Posts:
    """An immutable table of posts, as `load` returns it.

    Attributes:
        name: The name by which messages refer to the table.
        table: The user's columns, unmodified. It has every row, including those that were not selected.
        rows: The selected rows, under the index of `table`, with each standard column as text (empty if missing).
            It also has `key` (a stable identifier), `row` (the number that messages use) and `image_digest`.
            Labelled rows have the `text_id` and `image_id` of `identify_posts`, and `is_leaked` marks the test rows
            that are related to a train or dev row.
        headers: The table's own header for each lower-case or standard column name.
        codebook: The labels and their definitions.
        provenance: The LLM and the prompt of each generated column.
        frame: The DataFrame that was loaded, if any, whose index `export` restores.
        skipped: One message for each row that `drop_invalid` removed.
        limit: The `limit` with which `load` selected a sample of the rows, if it did.
        source_file: The file that was loaded, if any, which `export` may replace.
        input_paths: The resolved path of each file that was loaded.
        verified_stamps: For each header with stamps, the stamp of every cell that is unchanged since it was generated.
        sources: The LLM and the prompt that a stamp stands for, by `CellSource.key`.
    """

    name: str
    table: pd.DataFrame
    rows: pd.DataFrame
    headers: dict[str, str]
    codebook: Codebook
    provenance: dict[str, ColumnProvenance] = field(default_factory=dict)
    frame: pd.DataFrame | None = None
    skipped: tuple[str, ...] = ()
    limit: int | None = field(default=None, kw_only=True)
    source_file: SourceFile | None = field(default=None, kw_only=True)
    input_paths: tuple[Path, ...] = field(default=(), kw_only=True)
    verified_stamps: dict[str, pd.Series] = field(default_factory=dict, repr=False)
    sources: dict[str, ColumnProvenance] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    # Selecting rows

    def where(self, mask: pd.Series) -> Self:
        """Return the posts for which `mask` is true."""
        return replace(self, rows=self.rows[mask])

    def sort_by_key(self) -> Self:
        """Return the posts in an order that is independent of the table's."""
        return replace(self, rows=self.rows.sort_values("key"))

    def select_labelled(self, split: str | None = None) -> Self:
        """Return the labelled posts of `split`, or of every split."""
        is_labelled = self.rows["label"] != ""
        return self.where(is_labelled & (self.rows["split"] == split) if split else is_labelled)

    def require_split(self, split: str) -> Self:
        """Return the labelled posts of `split`, or raise an `InputError` if there are none."""
        if not len(posts := self.select_labelled(split)):
            counts = self.select_labelled().rows["split"].value_counts().to_dict()
            raise InputError(f"{self.name} has no labelled {split} rows. Labelled rows by split: {counts or 'none'}.")
        if split == "test":
            posts.require_gold_labels()
        return posts

    # Reading and adding columns

    def has_column(self, column: str) -> bool:
        """Return whether the table has `column`, in any case."""
        return column.casefold() in self.headers

    def get_column(self, name: str) -> pd.Series:
        """Return the selected rows of the table's column `name`, as text."""
        if not self.has_column(name):
            raise InputError(format_unknown_name("column", name, self.headers))
        return convert_to_text(self.table.loc[self.rows.index, self.headers[name.casefold()]])

    def match_targets(self, known_targets: list[str]) -> pd.Series:
        """Return each row's target in its spelling among `known_targets`, if it is one of them."""
        targets = self.rows["target"]
        cells = self.get_column("target") if self.has_column("target") else targets
        matches = match_targets(cells.where(cells != "", targets), known_targets)
        return matches.where(matches.isin(known_targets), targets)

    def get_required_mask(self, column: str) -> pd.Series:
        """Return which rows are expected to have a value in the generated `column`, according to its `ColumnSpec`."""
        return resolve_column_spec(column, self.provenance).get_required_mask(self.rows)

    def with_columns(self, columns: dict[str, pd.Series]) -> Self:
        """Return these posts with `columns` added or replaced. A replaced column keeps its header and its position.

        If a header is in use for another role, as when `caption` holds the text, the new header ends in `_2`.
        """
        existing_headers = {normalize_header(header) for header in self.table}
        new_headers = {
            name.casefold(): f"{name}_2" if name.casefold() in existing_headers else name for name in columns
        }
        headers = new_headers | self.headers
        table = self.table.assign(**{headers[name.casefold()]: values for name, values in columns.items()})
        replaced_headers = {headers[name.casefold()] for name in columns}
        verified = {header: values for header, values in self.verified_stamps.items() if header not in replaced_headers}
        return replace(self, table=table, headers=headers, verified_stamps=verified)

    def with_results(self, columns: dict[str, pd.Series]) -> Self:
        """Return these posts with a system's output `columns`. Existing columns of those names get a numeric suffix."""
        existing_headers = {normalize_header(header): header for header in self.table}
        new_names = [name.casefold() for name in columns]
        conflicts = [existing_headers[name] for name in new_names if name in existing_headers]
        suffix = next(
            number
            for number in count(1)
            if not any(f"{header}_{number}".casefold() in existing_headers for header in conflicts)
        )
        renames = {header: f"{header}_{suffix}" for header in conflicts}
        if renames:
            logger.warning(
                f"The table already has {format_list(conflicts)}; that is kept as {format_list([*renames.values()])}."
            )
        renames |= {
            stamps.get_stamp_header(self.table, header): renames[header] + stamps.STAMP_SUFFIX
            for header in renames.keys() & self.verified_stamps.keys()
        }
        return self.rename_headers(renames).with_columns(columns)

    def rename_headers(self, renames: dict[str, str]) -> Self:
        """Rename columns. One that is named after its header gets the new name, and one with a role keeps it."""
        new_names = {normalize_header(old): normalize_header(new) for old, new in renames.items()}
        names = {
            name: new_names.get(name, name) if name == normalize_header(header) else name
            for name, header in self.headers.items()
        }
        return replace(
            self,
            table=self.table.rename(columns=renames),
            headers={names[name]: renames.get(header, header) for name, header in self.headers.items()},
            provenance={names.get(name, name): entry for name, entry in self.provenance.items()},
            verified_stamps={renames.get(header, header): values for header, values in self.verified_stamps.items()},
        )

    # Provenance

    def get_stamps(self, name: str) -> pd.Series:
        """Return the stamp of each cell of the column `name` that is unchanged since it was generated, or else ""."""
        verified = self.verified_stamps.get(self.headers.get(name.casefold(), ""))
        return pd.Series("", self.rows.index, dtype=object) if verified is None else verified.loc[self.rows.index]

    def list_generated_label_errors(self) -> list[str]:
        """Return a message for each column whose cells, which an LLM or a model wrote, serve as labels."""
        if not self.verified_stamps or not self.has_column("label"):
            return []
        labels = convert_to_text(self.table[self.headers["label"]])
        messages = []
        for matches in stamps.find_generated_labels(labels, self.headers["label"], self.verified_stamps):
            generated = matches[(matches != "") & matches.index.isin(self.rows.index)]
            if len(generated):
                names = format_list(list(dict.fromkeys(source.name for source in stamps.count_sources(generated))))
                messages.append(
                    f"{len(generated):,} label(s) are predictions of {names}, and only a person's label is gold: row "
                    f"{format_list(self.rows.loc[generated.index, 'row'].tolist())}. Clear them or, once a person has "
                    f"checked them, delete the table's column that ends in `{stamps.STAMP_SUFFIX}`"
                )
        return messages

    def require_gold_labels(self) -> None:
        """Raise an `InputError` if an LLM or a model wrote a label of the selected rows."""
        if messages := self.list_generated_label_errors():
            raise InputError(f"Cannot evaluate on {self.name}. {messages[0]}.")

    def with_model_codebook(self, codebook: Codebook, targets: set[str]) -> Self:
        """Return these posts with a model's `codebook`. If it has a single target, rows without a target get that."""
        rows = self.rows
        if len(targets) == 1:
            rows = rows.assign(target=rows["target"].where(rows["target"] != "", *targets))
        return replace(self, rows=rows, codebook=codebook)

    # Validating

    def check_input_column(self, column: str) -> None:
        """Raise an `InputError` if `column` holds the gold label or the split."""
        if self.has_column(column) and self.headers[column] in (self.headers.get("label"), self.headers.get("split")):
            raise InputError(f"The column {column!r} is the gold label or the split, which no model may read.")

    def require_targets(self) -> None:
        """Raise an `InputError` if a row has no target."""
        if row_numbers := self.rows.loc[self.rows["target"] == "", "row"].tolist():
            subject = "The table" if len(row_numbers) == len(self) else f"Row {format_list(row_numbers)}"
            raise InputError(f"{subject} has no target. Fill a `target` column, or set --target.")

    def find_empty_posts(self) -> pd.Series:
        """Return an error message for each row that has neither text nor an image."""
        index = self.rows.index[(self.rows["text"] == "") & (self.rows["image"] == "")]
        return pd.Series("it has neither text nor an image", index, dtype=object)

    def find_broken_images(self, *, skip_complete_jpegs: bool = False) -> pd.Series:
        """Return an error message for each row whose image `find_image_errors` cannot decode."""
        paths = self.rows["image"]
        causes = images.find_image_errors(paths, skip_complete_jpegs=skip_complete_jpegs)
        errors = {path: f"image {path[:300]}: {cause}" for path, cause in causes.items()}
        return paths[paths.isin(errors)].map(errors)

    def format_row_errors(self, errors: pd.Series) -> list[str]:
        """Prefix each message in `errors`, which is indexed like `rows`, with its row's number and ID."""
        rows = self.rows.loc[errors.index]
        return [
            f"row {row_number} (id {post_id}): {error}" if post_id else f"row {row_number}: {error}"
            for row_number, post_id, error in zip(rows["row"], rows["id"], errors, strict=True)
        ]

    def drop_invalid(self, *errors: pd.Series, skip_bad: bool) -> Self:
        """Return these posts without the rows in `errors`. Unless `skip_bad` is set, raise an `InputError` instead."""
        first_errors = pd.concat(errors).groupby(level=0).first()
        if first_errors.empty:
            return self
        messages = self.format_row_errors(first_errors)
        listing = format_list(messages, 20, "\n  ")
        if not skip_bad:
            raise InputError(f"{len(messages):,} row(s) cannot be used. Fix them, or pass --skip-bad.\n  {listing}")
        logger.warning(f"Skipping {len(messages):,} row(s):\n  {listing}")
        return replace(self, rows=self.rows.drop(first_errors.index), skipped=(*self.skipped, *messages))

    # Hashing

    def compute_fingerprint(self) -> str:
        """Return a digest of these labelled rows.

        It is independent of row order, file paths, other columns, and a codebook that only renames the labels.
        """
        posts = self.sort_by_key()
        content = [posts.rows[name].tolist() for name in ("key", "text", "image_digest")]
        label_cells = posts.get_column("label")
        label_spellings = label_cells.map({cell: normalize_label(cell) for cell in set(label_cells)})
        return compute_digest([*content, label_spellings.tolist(), pd.factorize(posts.rows["label"])[0].tolist()])

    # Exporting

    def export(self, out: Path | None = None) -> pd.DataFrame:
        """Return the selected rows of the user's table, with targets and splits filled in.

        Args:
            out: A file to write the table to, with its sidecar. Image paths in it are relative to that file.

        Returns:
            The table, with absolute image paths and its metadata in `attrs`.

        Example:
            >>> table = load("posts.csv").export(Path("posts.parquet"))
        """
        columns = {name: self._fill_column(name) for name in ("target", "split") if self.rows[name].any()}
        if self.has_column("image"):
            columns["image"] = self.rows["image"].replace("", None)
        posts = self.with_columns(columns)
        table = posts.table.loc[self.rows.index].reset_index(drop=True)
        sampled_names = ["text", *self.provenance]
        sidecar = Sidecar(
            self.codebook.model_dump(exclude={"labels", "inferred"} if self.codebook.inferred else None),
            posts._get_header_overrides(),
            {name: entry for name, entry in self.provenance.items() if entry.prompt_text},
            self._list_other_sources(),
            sample_columns(table, [posts.headers[name] for name in sampled_names if posts.has_column(name)]),
        )
        if out:
            source_file = self.source_file if len(self) == len(self.table) else None
            write_with_backup(self._rebase_images(table, out.parent), sidecar, out, source_file)
        if self.frame is not None:
            index_columns = [name for name in self.frame.index.names if name in table and name not in self.frame]
            table = table.drop(columns=index_columns).set_axis(self.frame.index[self.rows.index])
        table.attrs = {SIDECAR_ATTRIBUTE: sidecar.to_dict()}
        return table

    def _list_other_sources(self) -> dict[str, ColumnProvenance]:
        """Return the records of the stamped cells that `provenance` does not cover."""
        keys = {
            source.key
            for name, header in self.headers.items()
            if header in self.verified_stamps and not (name in self.provenance and self.provenance[name].signature)
            for source in stamps.count_sources(self.get_stamps(name))
        }
        return {key: entry for key, entry in self.sources.items() if key in keys}

    def _get_header_overrides(self) -> dict[str, str]:
        """Return the `columns` with which `load` would give these headers. An ignored column has an empty one."""
        unused_names = {normalize_header(header) for header in self.table if header not in self.headers.values()}
        roles = [*STANDARD_COLUMNS, *list_declared_columns()] if unused_names else []
        ignored = {name: "" for name in roles if name in unused_names and name not in self.headers}
        return ignored | {name: header for name, header in self.headers.items() if name != normalize_header(header)}

    def _fill_column(self, name: str) -> pd.Series:
        """Return the user's cells of the standard column `name`, with the values that `load` assigned."""
        cells = self.table.loc[self.rows.index, self.headers[name]] if self.has_column(name) else self.rows[name]
        texts = convert_to_text(cells)
        is_unchanged = texts != ""
        if name == "split":  # Dev rows may have been taken from train.
            is_unchanged &= (self.rows[name] != "dev") | ~texts.str.lower().str.startswith("train")
        return cells.astype(object).where(is_unchanged, self.rows[name].replace("", None))

    def _rebase_images(self, table: pd.DataFrame, base_directory: Path) -> pd.DataFrame:
        """Return the exported `table` with image paths relative to `base_directory`."""
        if not self.has_column("image"):
            return table
        paths = rebase_image_paths(self.rows["image"], self.get_column("image"), base_directory)
        return table.assign(**{self.headers["image"]: paths.replace("", None).reset_index(drop=True)})
