"""The follow-up request, which asks for the label alone after a reply that states no verdict."""

from stancelab.data import Codebook
from stancelab.data.sentences import is_refusal
from stancelab.data.verdicts import get_choices
from stancelab.llm.cost import Usage
from stancelab.llm.messages import Message, Reply, Request
from stancelab.llm.runner import CachedJob
from stancelab.llm.template import Template, get_shared_values
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.reasoning.tasks import PROMPT_DIRECTORY, VERDICT

FOLLOW_UP_TEMPLATE = Template.read(PROMPT_DIRECTORY / "follow_up.v1.txt")
ANSWER_FOLLOW_UP_TEMPLATE = Template.read(PROMPT_DIRECTORY / "answer_follow_up.v1.txt")


class FollowUpBuilder:
    """Builds the follow-ups of one assignment.

    A follow-up is the original prompt with the reply quoted after it. It adds no turn, so every engine accepts
    it, and it shares the original's prefix.
    """

    def __init__(self, assignment: TaskAssignment, codebook: Codebook) -> None:
        self._llm = assignment.llm
        answers = assignment.task.answers
        self._is_enabled = bool(answers) or _requests_verdict(assignment, codebook)
        self._choices = answers or tuple(get_choices(codebook))
        template = ANSWER_FOLLOW_UP_TEMPLATE if answers else FOLLOW_UP_TEMPLATE
        self._question = template.render(get_shared_values(codebook, answers))

    def create_request(self, request: Request, reply: Reply) -> Request | None:
        """Return the follow-up of a `reply` without a verdict, or None if the reply is truncated or a refusal."""
        if not self._is_enabled or reply.is_truncated or is_refusal(reply.answer):
            return None
        return self._quote_reply(request, reply.answer)

    def estimate_max_usage(self, job: CachedJob, request: Request) -> Usage:
        """Return the maximum usage of the follow-up that `request` may need. A constrained reply needs none."""
        if not self._is_enabled or (request.choices and job.engine.supports_choices):
            return Usage()
        return job.estimate_reserved_usage(self._quote_reply(request, "")) + Usage(prompt_tokens=request.max_tokens)

    def _quote_reply(self, request: Request, answer: str) -> Request:
        *earlier_messages, (role, (*earlier_parts, _)) = request.messages
        prompt = f'{request.prompt}\n\nYour reply was:\n"""\n{answer}\n"""\n\n{self._question}'
        temperature = float(self._llm.temperature or 0)
        return Request(
            messages=(*earlier_messages, Message(role, (*earlier_parts, prompt))),
            max_tokens=self._llm.max_tokens or VERDICT.max_tokens,
            temperature=temperature,
            sample_index=request.sample_index if temperature else 0,
            choices=self._choices,
            logprobs=request.logprobs,
        )


def _requests_verdict(assignment: TaskAssignment, codebook: Codebook) -> bool:
    """Return whether a verdict is expected. A custom rationale prompt that names no label does not ask for one."""
    task, text = assignment.task, assignment.task.template.text.casefold()
    if task.verdict_format == "none" or not codebook.is_self_describing:
        return False
    is_classification = task.verdict_format == "only" or assignment.logprobs or assignment.sample_count > 1
    names_labels = task.template.fields & {"labels", "definitions"} or all(
        name.casefold() in text for name in codebook.names
    )
    return bool(is_classification or names_labels)
