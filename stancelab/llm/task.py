"""A task: a prompt template, the column that it fills, and the parameters of its requests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from stancelab.data import Codebook, Posts
from stancelab.data.codebook import normalize_label
from stancelab.data.columns import ColumnSpec
from stancelab.data.images import ImageFile
from stancelab.data.verdicts import VerdictParser, get_choices
from stancelab.llm.messages import Message, Request
from stancelab.llm.settings import LLM
from stancelab.llm.template import Template
from stancelab.utils.errors import InputError, validate_fields
from stancelab.utils.files import PathLike, compute_digest

POST_TEXT_FIELDS = {"text", "context", "source"}
SAMPLING_TEMPERATURE = 0.7
ANSWER_INSTRUCTION = "Answer with only one of: {answers}."


@dataclass(frozen=True)
class FewShotExamples:
    """The turns that precede each post's prompt: a user's and an assistant's for each example.

    Attributes:
        messages: The turns for every post that has no replacement.
        replacements: The turns for each post that is related to an example, by its row index.
    """

    messages: tuple[Message, ...]
    replacements: Mapping[int, tuple[Message, ...]] = field(default_factory=dict, hash=False)

    @property
    def count(self) -> int:
        return len(self.messages) // 2

    @property
    def digest(self) -> str:
        parts = (part for message in self.messages for part in message.content)
        return compute_digest([part if isinstance(part, str) else part.digest for part in parts])

    def get_messages(self, row_index: int) -> tuple[Message, ...]:
        return self.replacements.get(row_index, self.messages)


@dataclass(frozen=True)
class Task:
    """Something that an LLM writes about each post, into one column.

    Args:
        column: The column's name, the rows that need it, and how models truncate and order it.
        template: The prompt.
        max_tokens: The maximum length of a reply, unless the LLM's `max_tokens` overrides it.
        uses_image: Whether requests include the post's image.
        verdict_format: Whether a reply states a label: `"none"`, as its `"last"` line, or as its `"only"` content.
        answers: The only allowed replies of a task without a verdict. The template's `{answers}` lists them, or
            else a line that is appended to it.
        base_name: The name of the task that this one is derived from, if its column has another name.
        fewshot: The examples that precede each prompt.
        has_custom_prompt: Whether `with_prompt` changed the template's text.

    Example:
        >>> Task(ColumnSpec("emotion"), Template("emotion.v1", "Name the emotion in: {text}"), max_tokens=8).name
        'emotion'
    """

    column: ColumnSpec
    template: Template
    max_tokens: int = 256
    uses_image: bool = True
    verdict_format: Literal["none", "last", "only"] = "none"
    answers: tuple[str, ...] = ()
    base_name: str = ""
    fewshot: FewShotExamples | None = None
    has_custom_prompt: bool = False

    def __post_init__(self) -> None:
        if self.answers and self.verdict_format != "none":
            raise InputError(f"The task {self.name} answers with the codebook's labels, so it takes no other answers.")
        if (
            len({normalize_label(answer) for answer in self.answers} - {""}) < len(self.answers)
            or len(self.answers) == 1
        ):
            raise InputError(f"The task {self.name} needs two or more distinct answers, not {list(self.answers)}.")
        if "answers" in self.template.fields and not self.answers:
            raise InputError(f"The prompt {self.template.name} lists {{answers}}. Pass --answers {self.name}=A,B,C.")

    @property
    def name(self) -> str:
        return self.column.name

    def create_parser(self, codebook: Codebook) -> VerdictParser | None:
        """Return the parser of the answer or the label that a reply states, or None if replies are free text."""
        if self.answers:
            answers = validate_fields(Codebook, {"labels": dict.fromkeys(self.answers, "")}, f"The task {self.name}")
            return VerdictParser(answers, allow_letters=False)
        return VerdictParser(codebook) if self.verdict_format != "none" and codebook.is_self_describing else None

    def with_prompt(self, prompt: Template | PathLike | None) -> Self:
        """Return this task with another template. If the task reads the post's text, so must that template."""
        if prompt is None:
            return self
        template = prompt if isinstance(prompt, Template) else Template.read(prompt)
        reads_post = template.fields & POST_TEXT_FIELDS or template.column_fields
        if self.template.fields & POST_TEXT_FIELDS and not reads_post:
            raise InputError(f"The {self.name} prompt {template.name} does not include the post. Add {{text}} to it.")
        has_custom_prompt = self.has_custom_prompt or template.text != self.template.text
        return replace(self, template=template, has_custom_prompt=has_custom_prompt)

    def create_requests(
        self, posts: Posts, llm: LLM, sample_count: int = 1, logprobs: bool = False
    ) -> Iterator[list[Request]]:
        """Yield the requests for each post, one for each sample."""
        choices = tuple(get_choices(posts.codebook) if self.verdict_format == "only" else self.answers)
        max_tokens = llm.max_tokens or self.max_tokens
        default_temperature = SAMPLING_TEMPERATURE if sample_count > 1 else 0
        temperature = float(default_temperature if llm.temperature is None else llm.temperature)
        for row_index, message in zip(posts.rows.index.tolist(), self.create_messages(posts), strict=True):
            messages = (*self.fewshot.get_messages(row_index), message) if self.fewshot else (message,)
            yield [
                Request(messages, max_tokens, temperature, index, choices, logprobs) for index in range(sample_count)
            ]

    def create_messages(self, posts: Posts) -> Iterator[Message]:
        """Yield the user's turn for each post: its image, if the task uses it, and its prompt."""
        template = self.template
        if self.answers and "answers" not in template.fields:
            template = replace(template, text=f"{template.text}\n\n{ANSWER_INSTRUCTION}")
        columns = posts.rows["image"].tolist(), posts.rows["image_digest"].tolist()
        for image_path, image_digest, prompt in zip(*columns, template.render_posts(posts, self.answers), strict=True):
            has_image = image_path and self.uses_image
            yield Message("user", (ImageFile(image_path, image_digest), prompt) if has_image else (prompt,))

    def format_request(self, request: Request) -> str:
        """Return the turns of one of the task's requests as text, with each image as its path."""
        turns = [
            "\n".join([f"[{role}]", *(part if isinstance(part, str) else f"[image: {part.path}]" for part in content)])
            for role, content in request.messages
        ]
        return "\n\n".join(turns)

    def describe_codebook(self, codebook: Codebook) -> dict[str, Any]:
        """Return the parts of `codebook` that the requests depend on. A cell is regenerated when they change."""
        fields = self.template.fields | ({"labels"} if self.verdict_format == "only" else set())
        parts = {
            "labels": codebook.names,
            "definitions": [[name, label.definition, *label.examples] for name, label in codebook.labels.items()],
            "domain": codebook.domain,
        }
        return {name: part for name, part in parts.items() if name in fields}
