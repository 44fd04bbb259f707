"""Implement the `--format`, `--out` and `--details` options of `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stancelab.cli.output import print_leaderboards
from stancelab.cli.terminal import print_line
from stancelab.utils.errors import InputError

if TYPE_CHECKING:
    from stancelab.commands.compare import CompareResult

FORMAT_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
OUTPUT_FORMATS = ("table", *FORMAT_BY_SUFFIX.values())


@dataclass(frozen=True)
class ComparisonOutput:
    """A comparison, with the format in which to print it."""

    result: CompareResult
    output_format: str
    details: bool

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict()


def _resolve_file_format(path: Path, output_format: str | None) -> str:
    file_format = FORMAT_BY_SUFFIX.get(path.suffix.lower(), output_format)
    if file_format is None or file_format == "table":
        raise InputError(
            f"--out must end in one of {', '.join(FORMAT_BY_SUFFIX)}, unless --format names a file format."
        )
    if output_format not in (None, file_format):
        raise InputError(f"--format is {output_format}, but the suffix of {path} means {file_format}.")
    return file_format


def compare_and_save(
    *, output_format: str | None = None, out: str | None = None, details: bool = False, **arguments: Any
) -> ComparisonOutput:
    """Call `compare` with `arguments`. With `out`, `output_format` applies to that file, and a table is printed."""
    from stancelab.commands.compare import compare
    from stancelab.data.tables import check_report_output
    from stancelab.utils.files import write_atomically

    if not out:
        return ComparisonOutput(compare(**arguments), output_format or "table", details)
    file_format = _resolve_file_format(Path(out), output_format)
    check_report_output(Path(out))
    comparison = ComparisonOutput(compare(**arguments), "table", details)
    with write_atomically(Path(out)) as temporary_path:
        temporary_path.write_text(comparison.result.format_document(file_format, details), encoding="utf-8", newline="")
    return comparison


def print_comparison(comparison: ComparisonOutput) -> None:
    if comparison.output_format == "table":
        print_leaderboards(comparison.result, comparison.details)
    else:
        document = comparison.result.format_document(comparison.output_format, comparison.details)
        print_line(document.replace("\r\n", "\n").removesuffix("\n"))
