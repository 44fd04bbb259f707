"""Tasks that read only the image. Their prompts include neither text nor target, so each image needs one request."""

from pathlib import Path

from stancelab.data.columns import CAPTION_COLUMN, OCR_COLUMN
from stancelab.llm.task import Task
from stancelab.llm.template import Template

PROMPT_DIRECTORY = Path(__file__).parent / "prompts"

CAPTION = Task(CAPTION_COLUMN, Template.read(PROMPT_DIRECTORY / "caption.v1.txt"), max_tokens=100)
OCR = Task(OCR_COLUMN, Template.read(PROMPT_DIRECTORY / "ocr.v1.txt"), max_tokens=300)

QUESTION_CAPTION_TEMPLATE = Template.read(PROMPT_DIRECTORY / "question_caption.v1.txt")
"""Replaces the caption's template when a question steers it, as in PromptCap."""
