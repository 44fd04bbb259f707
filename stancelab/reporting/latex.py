"""Tables as LaTeX that needs only the booktabs package, and compiles whatever their text contains."""

import re
import unicodedata
from collections.abc import Iterable
from math import ceil

from stancelab.reporting.tables import Table
from stancelab.utils.errors import replace_control_characters

COLUMN_WIDTH_CHARACTERS, PAGE_WIDTH_CHARACTERS = 48, 106
"""How much footnote-size text fits in a column and across the page of a two-column paper."""
CHARACTER_WIDTH_EM = 0.5
CELL_PADDING_CHARACTERS = 1.5
CODE_POINT_WIDTH_CHARACTERS = 8
MIN_TEXT_WIDTH_CHARACTERS = 12

_ESCAPES = (
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "{''}", "`": r"\`{}"}
    | {"±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "§": r"$^\S$", "¶": r"$^\P$"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
)
_STANDARD_CHARACTER = re.compile(r"[ -~ßæÆøØœŒłŁ\u0131\u2013—\u2018\u2019“”…¿¡]")
_STANDARD_ACCENTED_LETTER = re.compile(r"[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_UNICODE_MACRO = (
    "% XeLaTeX and LuaLaTeX print these characters if the font has them. pdfLaTeX prints their code points.\n"
    r"\providecommand{\stancelabchar}[2]{\ifdefined\Umathchar#1\else{\tiny[U+#2]}\allowbreak\fi}"
)


def format_latex(tables: Iterable[Table]) -> str:
    """Return `tables` as LaTeX that requires the booktabs package."""
    blocks = list(map(_format_table, tables))
    macros = [_UNICODE_MACRO] if any(r"\stancelabchar" in block for block in blocks) else []
    return "\n\n".join([r"% Requires \usepackage{booktabs}.", *macros, *blocks]) + "\n"


def _escape_text(text: str) -> str:
    text = unicodedata.normalize("NFC", replace_control_characters(" ".join(text.split())))
    return "".join(map(_escape_character, text)).replace("--", "-{}-")


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    is_accented = character <= "ž" and _STANDARD_ACCENTED_LETTER.fullmatch(unicodedata.normalize("NFD", character))
    if is_accented or _STANDARD_CHARACTER.fullmatch(character):
        return character
    return rf"\stancelabchar{{{character}}}{{{ord(character):04X}}}"


def _estimate_width(text: str) -> int:
    """Return the width of `text` in average characters. Capitals and printed code points are wider."""
    code_point_count = _escape_text(text).count(r"\stancelabchar")
    return len(text) + ceil(sum(map(str.isupper, text)) / 2) + (CODE_POINT_WIDTH_CHARACTERS - 1) * code_point_count


def _compute_column_widths(table: Table) -> list[int]:
    """Return each column's width in characters. To fit the page, headers wrap first, and then the widest texts."""
    columns = list(zip(table.header, *table.rows, strict=True))
    available_width = PAGE_WIDTH_CHARACTERS - CELL_PADDING_CHARACTERS * len(columns)
    widths = [max(map(_estimate_width, column)) for column in columns]
    if sum(widths) > available_width:
        widths = [max(map(_estimate_width, [*header.split(), *cells])) for header, *cells in columns]
    while sum(widths) > available_width and table.text_column_count:
        index = max(range(table.text_column_count), key=widths.__getitem__)
        if widths[index] <= MIN_TEXT_WIDTH_CHARACTERS:
            break
        widths[index] -= 1
    return widths


def _format_cell(text: str, width: int, is_numeric: bool, is_header: bool = False, is_best: bool = False) -> str:
    source = _escape_text(text)
    if is_best:
        source = re.sub(r"\d\.\d+", r"\\textbf{\g<0>}", source, count=1)
    if _estimate_width(text) <= width:
        return source
    alignment, position = r"\raggedleft" if is_numeric else r"\raggedright", "b" if is_header else "t"
    source = re.sub(r"(?<=[/:+=])(?=\w)", r"\\allowbreak{}", source)
    return rf"\parbox[{position}]{{{width * CHARACTER_WIDTH_EM:g}em}}{{{alignment}\strut {source}\strut}}"


def _format_table(table: Table) -> str:
    widths = _compute_column_widths(table)
    is_wide = sum(widths) + CELL_PADDING_CHARACTERS * len(widths) > COLUMN_WIDTH_CHARACTERS
    environment = "table*" if is_wide else "table"

    def format_row(cells: list[str], row_index: int | None) -> str:
        sources = (
            _format_cell(
                cell,
                widths[index],
                is_numeric=index >= table.text_column_count,
                is_header=row_index is None,
                is_best=(row_index, index) in table.best_cells,
            )
            for index, cell in enumerate(cells)
        )
        return " & ".join(sources) + r" \\"

    body = []
    for row_index, row in enumerate(table.rows):
        if row_index == 0 or row_index in table.group_titles:
            body.append(r"\midrule")
        if title := table.group_titles.get(row_index):
            body.append(rf"\multicolumn{{{len(widths)}}}{{l}}{{\textit{{{_escape_text(title)}}}}} \\")
        body.append(format_row(row, row_index))
    lines = [
        rf"\begin{{{environment}}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{{'l' * table.text_column_count}{'r' * table.numeric_column_count}}}",
        r"\toprule",
        format_row(table.header, None),
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{_escape_text(f'{table.title}. {table.markup_note}')}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines)
