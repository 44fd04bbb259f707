"""The tasks that read a post's text. The rationale and verdict prompts share a prefix, which engines can reuse."""

from pathlib import Path

from stancelab.data.columns import RATIONALE_COLUMN, SUMMARY_COLUMN, VERDICT_COLUMN
from stancelab.llm.task import Task
from stancelab.llm.template import Template

PROMPT_DIRECTORY = Path(__file__).parent / "prompts"

RATIONALE = Task(
    RATIONALE_COLUMN, Template.read(PROMPT_DIRECTORY / "rationale.v1.txt"), max_tokens=400, verdict_format="last"
)
SUMMARY = Task(SUMMARY_COLUMN, Template.read(PROMPT_DIRECTORY / "summary.v1.txt"), max_tokens=120, uses_image=False)
VERDICT = Task(VERDICT_COLUMN, Template.read(PROMPT_DIRECTORY / "verdict.v1.txt"), max_tokens=32, verdict_format="only")
