"""Show the requests that would be sent, without an engine or the cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stancelab.data import Posts
from stancelab.llm.messages import Request
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.validation import check_task_inputs

PLACEHOLDER_LLM = "vllm:MODEL"
"""Stands in for the LLM when prompts are only shown. Every chat engine gets the same messages."""


@dataclass(frozen=True)
class PromptPreview:
    """The request for one cell, and its printable `text`. `row` is its number in a file, or a DataFrame's label."""

    column: str
    row: Any
    request: Request
    text: str

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        messages = [
            {
                "role": role,
                "content": [{"text": part} if isinstance(part, str) else {"image": part.path} for part in content],
            }
            for role, content in self.request.messages
        ]
        return {"column": self.column, "row": self.row, "messages": messages, "choices": list(self.request.choices)}


def create_previews(posts: Posts, assignments: Iterable[TaskAssignment], post_count: int | None) -> list[PromptPreview]:
    """Return each task's requests for its first `post_count` posts, or else for its first one."""
    previews = []
    posts = posts.where(~posts.rows.index.isin(posts.find_empty_posts().index))
    for task, llm, sample_count, logprobs in assignments:
        is_required = task.column.get_required_mask(posts.rows)
        shown_posts = posts.where(is_required & (is_required.cumsum() <= (post_count or 1)))
        check_task_inputs(task, shown_posts)
        requests = task.create_requests(shown_posts, llm, sample_count, logprobs)
        previews += [
            PromptPreview(task.name, row, samples[0], task.format_request(samples[0]))
            for row, samples in zip(shown_posts.rows["row"].tolist(), requests, strict=True)
        ]
    return previews


def serialize_previews(previews: Iterable[PromptPreview]) -> dict[str, Any]:
    """Return the object that `--show-prompt --json` prints."""
    return {"prompts": [preview.to_dict() for preview in previews]}
