"""`export`: save a run's models as a directory that can be shared."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stancelab.commands.loading import create_predictor
from stancelab.fusion.serialization import save_predictor
from stancelab.runs.run import Run
from stancelab.runs.systems import CombinedSystem
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike


@dataclass
class ExportResult:
    """The exported directory, the model's name, and the files that were written with their total size."""

    output_directory: Path
    name: str
    files: list[Path]
    size_bytes: int

    def to_dict(self) -> dict[str, Any]:
        """Return what `export --json` prints."""
        return {
            "output_directory": str(self.output_directory),
            "name": self.name,
            "files": [str(file) for file in self.files],
            "size_bytes": self.size_bytes,
        }


def export_model(run: PathLike, output_directory: PathLike) -> ExportResult:
    """Write a trained run's weights, settings, labels and model card to a directory that holds no post and no path.

    `predict` and `StanceClassifier.from_pretrained` take the directory, or its ID once it is uploaded to the Hugging
    Face hub. Local encoders are copied into it, and hub encoders are pinned to their revisions.

    Args:
        run: A run from `train`, or its directory.
        output_directory: A directory that is new, empty or an earlier export.

    Returns:
        The directory and its files.

    Example:
        >>> stancelab.export_model(stancelab.train("posts.csv"), "my-model")
    """
    saved_run, directory = Run.open(run), Path(output_directory).expanduser()
    if isinstance(saved_run.system, CombinedSystem):
        raise InputError(
            f"{saved_run.directory} is a combined run, and an export cannot contain its LLM. "
            "Export the trained run that it was made from."
        )
    files = save_predictor(create_predictor(saved_run), directory)
    return ExportResult(directory, saved_run.name, files, sum(file.stat().st_size for file in files))
