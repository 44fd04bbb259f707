"""The style and layout that all figures share, and their conversion to SVG and PDF.

Every figure has the width of a paper's column, which is also that of a phone's screen.
"""

import base64
import colorsys
import io
import logging
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text

from stancelab.utils.errors import format_list, replace_control_characters
from stancelab.utils.files import write_atomically

logger = logging.getLogger(__name__)

TEXT_COLOR, MUTED_COLOR, ACCENT_COLOR = "#1c2430", "#8a94a3", "#2458c5"
PALETTE = ("#2458c5", "#e07b00", "#0a9469", "#c0397b", "#7b52c9", "#3fa7d6", "#8c6d31", "#d1342f", "#6b7a1f", "#555f6e")
MARKERS = "osD^vPX"
FONT_FAMILY = "DejaVu Sans"
COLUMN_WIDTH_INCHES, COLUMN_WIDTH_CHARACTERS = 3.25, 44
LINE_HEIGHT_INCHES = 0.15
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "font.sans-serif": [FONT_FAMILY, "Arial"],
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.labelspacing": 0.3,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",  # The browser draws the text, with its fonts for every script.
    "svg.hashsalt": "stancelab",
}


class Plot(NamedTuple):
    """A figure, with the stem of its PDF file's name and a description for readers who cannot see it."""

    file_stem: str
    description: str
    figure: Figure


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply `RC_PARAMS`, and suppress Matplotlib's warning about each character that the font lacks."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def get_style(index: int) -> dict[str, Any]:
    """Return the color and the marker of a series. Beyond the palette, hues advance by the golden angle."""
    hue, lightness = index * (3 - math.sqrt(5)) / 2 % 1, 0.3 + 0.15 * (index % 3)
    color = PALETTE[index] if index < len(PALETTE) else to_hex(colorsys.hls_to_rgb(hue, lightness, 0.6))
    return {"color": color, "marker": MARKERS[index % len(MARKERS)]}


def wrap_label(label: str, width: int = COLUMN_WIDTH_CHARACTERS) -> str:
    """Return all of `label` in lines of `width` Latin characters. A wide character, as in Chinese, counts as two."""
    label = replace_control_characters(" ".join(label.split()))
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in label)
    return textwrap.fill(label, max(1, width * len(label) // max(1, len(label) + wide_count)))


def count_lines(text: str) -> int:
    return text.count("\n") + 1


def create_figure(height_inches: float, axes_count: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a figure of a column's width, with `axes_count` axes side by side."""
    figure = Figure((COLUMN_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, [figure.add_subplot(1, axes_count, index + 1) for index in range(axes_count)]


def add_title(figure: Figure, title: str) -> None:
    """Add `title` above the axes, and make the figure taller by its height."""
    text = figure.suptitle(wrap_label(title), fontsize="medium").get_text()
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT_INCHES * count_lines(text))


def add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend below the axes, and make the figure taller by its height. `handles` is keyed by label."""
    labels = list(map(wrap_label, handles))
    figure.legend(list(handles.values()), labels, loc="outside lower left")
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT_INCHES * sum(map(count_lines, labels)))


def encode_svg_url(figure: Figure) -> str:
    """Return `figure` as a data URL. As the source of an `<img>`, an SVG cannot run scripts."""
    figure.savefig(buffer := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` in the format of the suffix of `path`. Other installed fonts supply what its font lacks."""
    missing_characters = set()
    for text in figure.findobj(Text):
        families = {character: _find_font_family(character) for character in text.get_text() if not character.isascii()}
        text.set_fontfamily(list(dict.fromkeys([FONT_FAMILY, *filter(None, families.values())])))
        missing_characters |= {character for character, family in families.items() if not family}
    if missing_characters:
        logger.warning(f"{path} shows boxes for {format_list(sorted(missing_characters))}: no installed font has them.")
    file_format = path.suffix[1:].lower()
    metadata = {"CreationDate": None} if file_format == "pdf" else None
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=file_format, dpi=300, metadata=metadata)


@cache
def _find_font_family(character: str) -> str | None:
    return next((font.name for font in _list_fonts() if ord(character) in _get_code_points(font.fname)), None)


@cache
def _list_fonts() -> list[font_manager.FontEntry]:
    """Return the regular fonts, `FONT_FAMILY` first, including those installed since Matplotlib cached its list."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # Matplotlib cannot read some fonts, such as bitmap ones.
            manager.addfont(path)
    fonts = [font for font in manager.ttflist if (font.weight, font.style) == (400, "normal")]
    fonts = [font for font in fonts if "Last Resort" not in font.name]
    return sorted(fonts, key=lambda font: (font.name != FONT_FAMILY, font.name))


@cache
def _get_code_points(font_path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font_path).get_charmap())
