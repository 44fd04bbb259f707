"""Write the sheet that raters fill in, and read it back."""

import io
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from stancelab.data import images
from stancelab.data.annotation.design import ITEM_PATTERN, SampleDesign
from stancelab.data.cells import convert_to_text, normalize_header
from stancelab.data.codebook import Codebook
from stancelab.data.tables import check_output, read_table, write_table
from stancelab.data.tables.xlsx import MAX_CELL_LENGTH
from stancelab.utils.errors import InputError, format_list, replace_control_characters
from stancelab.utils.files import check_writable, write_atomically

logger = logging.getLogger(__name__)

POST_COLUMNS = ("id", "target", "context", "text", "image")
RATER_COLUMNS = ("label", "note")
COLUMN_WIDTHS = {"item": 16, "id": 12, "target": 20, "context": 40, "text": 70, "image": 62, "label": 14, "note": 30}
"""In characters, of about 7 pixels each."""
IMAGE_SIZE, IMAGE_CAPTION_HEIGHT = 400, 16
LINE_HEIGHT_POINTS, MAX_ROW_HEIGHT_POINTS, POINTS_PER_PIXEL = 15, 409, 0.75
INSTRUCTIONS = (
    "Choose one label for each post: its stance toward the target.",
    "Work from top to bottom. The order is random, so a sheet that you leave unfinished is still a random sample.",
    "Do not skip a difficult post. Choose the closest label, and explain it in the column `note`.",
    "Do not edit the column `item`. Save the file under your own name.",
)


def create_sheet_table(rows: pd.DataFrame, design: SampleDesign) -> pd.DataFrame:
    """Return the sheet for the drawn `rows`. It has no column of the table but those that make up the post."""
    table = rows[[name for name in POST_COLUMNS if rows[name].any()]].reset_index(drop=True)
    table.insert(0, "item", design.list_items())
    return table.assign(**dict.fromkeys(RATER_COLUMNS))


def check_sheet_output(path: Path) -> None:
    """Raise an `InputError` unless `path` can be written, and is either new or a sheet with no label and no note."""
    if not path.is_file() or not path.stat().st_size:
        check_output(path)
        return
    check_writable(path)
    try:
        is_blank = not read_sheet(path)[list(RATER_COLUMNS)].any(axis=None)
    except InputError:
        is_blank = False
    if not is_blank:
        raise InputError(f"Cannot write {path}: it exists, and is not a blank sheet. Set --out to another file.")


def write_sheet(table: pd.DataFrame, codebook: Codebook, path: Path) -> None:
    """Write `table`. A workbook also gets the codebook, a dropdown of labels, and the images instead of paths."""
    if path.suffix.lower() != ".xlsx":
        write_table(table, path)
        return
    from openpyxl import load_workbook

    cells = table.map(lambda cell: cell[: MAX_CELL_LENGTH // 2], na_action="ignore")  # Escapes add characters.
    with write_atomically(path) as temporary_path:
        write_table(cells.assign(image=None) if "image" in table else cells, temporary_path)
        workbook = load_workbook(temporary_path)
        _format_posts(workbook.active, table)
        if "image" in table:
            _embed_images(workbook.active, table)
        _add_codebook(workbook, codebook)
        _add_dropdown(workbook.active, table, codebook)
        workbook.save(temporary_path)


def _format_cells(sheet: Any, column_widths: list[int]) -> None:
    from openpyxl.styles import Alignment, Font

    alignment = Alignment(wrap_text=True, vertical="top")
    for cell in (cell for row in sheet.rows for cell in row):
        cell.alignment = alignment
        if cell.value is not None:  # The cell stays text, even after a rater edits it.
            cell.data_type, cell.quotePrefix = "s", True
    for cell, width in zip(sheet[1], column_widths, strict=True):
        cell.font, sheet.column_dimensions[cell.column_letter].width = Font(bold=True), width


def _format_posts(sheet: Any, table: pd.DataFrame) -> None:
    _format_cells(sheet, [COLUMN_WIDTHS[name] for name in table])
    sheet.freeze_panes = "A2"
    for row_number, row in enumerate(table.drop(columns=["image", *RATER_COLUMNS], errors="ignore").iloc, 2):
        line_count = max(
            sum(1 + len(line) // (COLUMN_WIDTHS[name] - 4) for line in cell.split("\n")) for name, cell in row.items()
        )
        sheet.row_dimensions[row_number].height = min(MAX_ROW_HEIGHT_POINTS, LINE_HEIGHT_POINTS * line_count + 4)


def _create_thumbnail(path: str, item: str) -> io.BytesIO:
    """Return the image as a JPEG with `item` above it, so that a rater can tell if sorting has left it behind."""
    from PIL import Image, ImageDraw

    image = images.load_image(path, IMAGE_SIZE)
    thumbnail = Image.new("RGB", (IMAGE_SIZE, image.height + IMAGE_CAPTION_HEIGHT), "white")
    thumbnail.paste(image, (0, IMAGE_CAPTION_HEIGHT))
    ImageDraw.Draw(thumbnail).text((2, 2), item, "black")
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer


def _embed_images(sheet: Any, table: pd.DataFrame) -> None:
    """Anchor each image inside its cell. All rows get the same height, so that an image fits wherever it is sorted."""
    from openpyxl.drawing.image import Image
    from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, OneCellAnchor
    from openpyxl.drawing.xdr import XDRPositiveSize2D
    from openpyxl.utils.units import pixels_to_EMU

    column_index, errors = list(table).index("image"), images.find_image_errors(table["image"])
    min_height, inset = (IMAGE_SIZE + IMAGE_CAPTION_HEIGHT + 8) * POINTS_PER_PIXEL, pixels_to_EMU(2)
    for row_index, (item, path) in enumerate(zip(table["item"], table["image"], strict=True), 1):
        dimensions = sheet.row_dimensions[row_index + 1]
        dimensions.height = max(dimensions.height, min_height)
        if path in errors:
            sheet.cell(row_index + 1, column_index + 1, "The image cannot be read.")
        elif path:
            image = Image(_create_thumbnail(path, item))
            size = XDRPositiveSize2D(pixels_to_EMU(image.width), pixels_to_EMU(image.height))
            sheet.add_image(image, OneCellAnchor(AnchorMarker(column_index, inset, row_index, inset), size))
    if errors:
        logger.warning(f"The sheet lacks {len(errors):,} image(s) that cannot be read: {format_list(list(errors), 3)}.")


def _add_codebook(workbook: Any, codebook: Codebook) -> None:
    sheet = workbook.create_sheet("codebook")
    rows = [[name, label.definition, "\n".join(label.examples)] for name, label in codebook.labels.items()]
    for row in [["label", "definition", "examples"], *rows, [], *(["", line] for line in INSTRUCTIONS)]:
        sheet.append(["\n".join(map(replace_control_characters, cell.split("\n"))) or None for cell in row])
    _format_cells(sheet, [20, 70, 70])


def _add_dropdown(sheet: Any, table: pd.DataFrame, codebook: Codebook) -> None:
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    letter = get_column_letter(list(table).index("label") + 1)
    label_range = f"codebook!$A$2:$A${len(codebook.labels) + 1}"
    validation = DataValidation(type="list", formula1=label_range, allow_blank=True, showErrorMessage=True)
    validation.add(f"{letter}2:{letter}{len(table) + 1}")
    sheet.add_data_validation(validation)


def read_sheet(path: Path) -> pd.DataFrame:
    """Return the `design`, `position`, `text`, `label` and `note` of a sheet's rows, indexed by row number."""
    table = read_table(path, {"item", "text", *RATER_COLUMNS}).rename(columns=normalize_header)
    if missing_names := [name for name in ("item", "label") if list(table).count(name) != 1]:
        raise InputError(f"{path} is not a sheet from `sample`: it needs one column named {missing_names[0]!r}.")
    sheet = table.reindex(columns=["item", "text", *RATER_COLUMNS]).apply(convert_to_text)
    codes = sheet["item"].str.lstrip("'").str.extract(f"^{ITEM_PATTERN.pattern}$")
    if (is_invalid := codes[0].isna() & (sheet["label"] != "")).any():
        raise InputError(
            f"Row {format_list(sheet.index[is_invalid].tolist())} of {path} has a label, but its item "
            f"{sheet.loc[is_invalid, 'item'].iloc[0][:50]!r} is not a code from `sample`. Copy it from the blank sheet."
        )
    return sheet.assign(design=codes[0], position=pd.to_numeric(codes[1])).dropna(subset="design")
