"""`demo`: run both stages and the comparison on the bundled sample, without an API key or a GPU."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stancelab.commands.compare import CompareResult, compare
from stancelab.commands.generate import generate
from stancelab.commands.train import train
from stancelab.commands.zeroshot import zeroshot
from stancelab.data.sample import CODEBOOK_PATH, write_sample
from stancelab.llm.settings import LLM
from stancelab.runs.run import Run
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)

DEMO_LLM = LLM(name="hf:HuggingFaceTB/SmolVLM-256M-Instruct", max_tokens=48, image_size=384)
DEMO_TASKS = ("rationale", "summary", "caption")
DEMO_SETTINGS = {"text_encoder": "minilm", "image_encoder": "dinov2", "epochs": 4, "batch_size": 4, "lr_text": 1e-4}


class DemoModel(NamedTuple):
    """The arguments of `train` for one system. `settings` overrides `DEMO_SETTINGS`."""

    name: str
    use: str | None = None
    settings: Mapping[str, Any] = {}


# The schedules are short, to fit minutes on a CPU. The image baseline and DiME converge more slowly on dev.
DEMO_MODELS = (
    DemoModel("text"),
    DemoModel("image", settings={"epochs": 8}),
    DemoModel("tmpt", use="rationale", settings={"lr_head": 5e-4}),
    DemoModel("dime", settings={"epochs": 8}),
    DemoModel("jtmo"),
)


@dataclass
class DemoResult(CompareResult):
    """The comparison of the demo's systems.

    Attributes:
        sample: The sample's table.
        example: One post, with the columns that the LLM generated for it.
        cue_counts: The number of test posts for each cue, which is how a post conveys its stance: in its `text`,
            in its `image` only, or by `sarcasm`.
        accuracy_by_cue: Each system's accuracy on the test posts of each cue.
        generated: The number of requests that the LLM answered, excluding cached ones.
        failed: The number of cells that could not be generated.
        caveat: What the scores do not show.
    """

    sample: Path
    example: dict[str, str]
    cue_counts: dict[str, int]
    accuracy_by_cue: dict[str, dict[str, float]]
    generated: int
    failed: int
    caveat: str

    def to_dict(self) -> dict[str, Any]:
        """Return what `demo --json` prints."""
        return super().to_dict() | {
            "sample": str(self.sample),
            "example": self.example,
            "cue_counts": self.cue_counts,
            "accuracy_by_cue": self.accuracy_by_cue,
            "generated": self.generated,
            "failed": self.failed,
            "caveat": self.caveat,
        }


def demo(*, cache: PathLike = "cache", runs: PathLike = "runs") -> DemoResult:
    """Generate columns with SmolVLM-256M, train five models on small encoders, and compare them with the LLM.

    The models are TMPT, DiME, JTMo, and a text-only and an image-only baseline. The first call downloads about 700 MB.

    Args:
        cache: The cache directory. A second call takes every reply from it.
        runs: The directory for the runs, and for the sample as `demo-sample`.

    Returns:
        The leaderboard, with each system's accuracy on posts whose stance is in the text, in the image, or sarcastic.

    Example:
        >>> stancelab.demo().table[["name", "accuracy", "macro_f1"]]
    """
    sample_path = write_sample(Path(runs) / "demo-sample")
    table_path = sample_path.with_name("generated.csv")

    logger.info("Stage 1: SmolVLM generates text about each post. The first run downloads about 700 MB of models.")
    generation = generate(sample_path, DEMO_LLM, tasks=DEMO_TASKS, out=table_path, codebook=CODEBOOK_PATH, cache=cache)
    baseline = zeroshot(table_path, DEMO_LLM, cache=cache, runs=runs)

    logger.info(f"Stage 2: {len(DEMO_MODELS)} models train on the posts and that text.")
    trained_runs = [
        train(
            table_path, model.name, use=model.use, settings={**DEMO_SETTINGS, **model.settings}, cache=cache, runs=runs
        )
        for model in DEMO_MODELS
    ]
    comparison = compare([*trained_runs, baseline.run] if baseline.run else trained_runs)

    table = generation.table
    test_cues = table[table["split"] == "test"].set_index("id")["cue"]
    return DemoResult(
        comparison.boards,
        sample=sample_path,
        example=table.iloc[0][["text", "target", *DEMO_TASKS]].to_dict(),
        cue_counts=test_cues.value_counts().to_dict(),
        accuracy_by_cue={
            system.name: _compute_accuracy_by_cue(Run.open(system.run), test_cues)
            for system in comparison.systems
            if system.run
        },
        generated=generation.generated + baseline.generated,
        failed=generation.failed + baseline.failed,
        caveat=(
            f"The sample is {len(table)} fictional, model-written posts that share {table['image'].nunique()} drawn "
            f"images; {len(test_cues)} of them are the test set. It shows what each kind of system can and cannot "
            "read, not which method is best on real posts. An LLM this small writes poorly."
        ),
    )


def _compute_accuracy_by_cue(run: Run, cue_by_id: pd.Series) -> dict[str, float]:
    is_correct = pd.Series((run.predicted == run.gold).mean(axis=0), run.rows["id"])
    return {cue: float(accuracy) for cue, accuracy in is_correct.groupby(cue_by_id).mean().items()}
