"""The verdict task as an NLI model performs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from stancelab.data import Codebook, Posts
from stancelab.data.hypotheses import create_hypotheses, fill_target
from stancelab.data.verdicts import get_choices
from stancelab.llm.messages import Message, Request
from stancelab.llm.settings import LLM
from stancelab.llm.task import Task
from stancelab.llm.template import Template
from stancelab.utils.errors import InputError

PREMISE_TEMPLATE = Template("premise.v1", "{text}")
GENERATIVE_ENGINE_HINT = "Pass --llm with an hf:, vllm: or openai: model."


@dataclass(frozen=True)
class NLITask(Task):
    """Its template is the premise. A request's text parts are that premise, and then the hypotheses.

    The request's `choices` are in the order of the hypotheses. The neutral label, which has none, is last.
    """

    @classmethod
    def from_task(cls, task: Task) -> Self:
        if task.verdict_format != "only":
            raise InputError(
                f"An NLI model gives only a verdict, and cannot write {task.name}. {GENERATIVE_ENGINE_HINT}"
            )
        template = task.template if task.has_custom_prompt else PREMISE_TEMPLATE
        if template.fields & {"labels", "definitions"}:
            raise InputError(
                f"The prompt {template.name} lists the labels, but an NLI model reads a prompt as the post itself. "
                f"Set each label's `hypothesis` in the codebook instead. Or: {GENERATIVE_ENGINE_HINT}"
            )
        return cls(**vars(replace(task, template=template, uses_image=False)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fewshot:
            raise InputError(f"An NLI model reads no examples, so --num-fewshot must be 0. {GENERATIVE_ENGINE_HINT}")

    def create_requests(
        self, posts: Posts, llm: LLM, sample_count: int = 1, logprobs: bool = False
    ) -> Iterator[list[Request]]:
        if sample_count > 1:
            raise InputError(f"An NLI model is deterministic, so --samples must be 1, not {sample_count}.")
        hypotheses = create_hypotheses(posts.codebook)
        label_by_choice = get_choices(posts.codebook)
        choices = tuple(sorted(label_by_choice, key=lambda choice: label_by_choice[choice] not in hypotheses))
        targets = posts.rows["target"].tolist()
        sentences = {target: [fill_target(text, target) for text in hypotheses.values()] for target in set(targets)}
        for premise, target in zip(self.template.render_posts(posts), targets, strict=True):
            message = Message("user", (premise, *sentences[target]))
            yield [Request((message,), max_tokens=1, choices=choices, logprobs=True)]

    def format_request(self, request: Request) -> str:
        premise, *hypotheses = map(str, request.messages[0].content)
        return "\n".join(["[premise]", premise, "", "[hypotheses]", *hypotheses])

    def describe_codebook(self, codebook: Codebook) -> dict[str, Any]:
        return super().describe_codebook(codebook) | {"hypotheses": create_hypotheses(codebook)}
