"""Select tokens on the device, and build replies from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from stancelab.backend.device import copy_to_device
from stancelab.llm.engines.hf.attention import to_device_indices
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.prompts import Prompt
from stancelab.llm.messages import LOGPROB_TOKEN_COUNT, Reply

type KeyedReply = tuple[str, Reply]

TOP_LOGPROB_COUNT = 20


@dataclass(eq=False)
class Completion:
    """The tokens that have been generated for a prompt.

    Attributes:
        top_logprobs: For each token, the log-probabilities of the top candidates by id, if the request asks for them.
    """

    prompt: Prompt
    token_ids: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    has_stop_token: bool = False

    @property
    def remaining_tokens(self) -> int:
        return 0 if self.has_stop_token else self.prompt.max_tokens - len(self.token_ids)

    def to_reply(self, model: ChatModel) -> KeyedReply:
        decode = model.tokenizer.decode
        text_ids = self.token_ids[:-1] if self.has_stop_token else self.token_ids
        logprobs = [
            (decode([token_id]), {decode([candidate]): logprob for candidate, logprob in candidates.items()})
            for token_id, candidates in list(zip(text_ids, self.top_logprobs, strict=False))[-LOGPROB_TOKEN_COUNT:]
        ]
        return self.prompt.key, Reply(
            llm=model.llm.name,
            text=self.prompt.reasoning_tag
            + decode([index for index in text_ids if index not in model.hidden_token_ids]),
            is_truncated=not self.has_stop_token,
            prompt_tokens=len(self.prompt.tokens),
            completion_tokens=len(self.token_ids),
            logprobs=logprobs,
        )


class TokenSampler:
    """Selects up to `step_count` tokens for each completion. They stay on the device until `update_completions`."""

    def __init__(self, completions: Sequence[Completion], step_count: int, stop_ids: list[int]) -> None:
        self._completions = completions
        self._stop_ids = stop_ids
        self._device_stop_ids = to_device_indices(stop_ids)
        self._remaining_tokens = to_device_indices([completion.remaining_tokens for completion in completions])
        requests = [completion.prompt.request for completion in completions]
        self._needs_logprobs = any(request.logprobs for request in requests)
        self._is_greedy = not any(request.temperature for request in requests)
        if not self._is_greedy:
            self._temperatures = copy_to_device(torch.tensor([[float(request.temperature)] for request in requests]))
            # Token i of a reply always uses the request's i-th random number.
            uniforms = [
                completion.prompt.create_rng().random(len(completion.token_ids) + step_count, np.float32)[-step_count:]
                for completion in completions
            ]
            self._uniforms = copy_to_device(torch.from_numpy(np.stack(uniforms, axis=1)))
        self._token_ids: list[Tensor] = []
        self._top_ids: list[Tensor] = []
        self._top_logprobs: list[Tensor] = []

    def sample_tokens(self, logits: Tensor) -> Tensor:
        """Return the next token of each row of `logits`, which is [rows, vocabulary]."""
        token_ids = logits.argmax(-1)
        if not self._is_greedy:
            cumulative = (logits / self._temperatures.clamp(min=1e-5)).softmax(-1).cumsum(-1)
            thresholds = self._uniforms[len(self._token_ids), :, None] * cumulative[:, -1:]
            sampled_ids = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=logits.shape[1] - 1)
            token_ids = torch.where(self._temperatures[:, 0] > 0, sampled_ids[:, 0], token_ids)
        if self._needs_logprobs:
            top = logits.log_softmax(-1, dtype=torch.float32).topk(min(TOP_LOGPROB_COUNT, logits.shape[1]))
            self._top_ids.append(top.indices)
            self._top_logprobs.append(top.values)
        self._token_ids.append(token_ids)
        return token_ids

    def count_finished_rows(self) -> int:
        """Return the number of rows that have reached a stop token or their limit. This waits for the device."""
        is_stop_token = torch.stack(self._token_ids)[..., None] == self._device_stop_ids
        return int((is_stop_token.any(2).any(0) | (self._remaining_tokens <= len(self._token_ids))).sum())

    def update_completions(self) -> None:
        """Append the sampled tokens to each completion, up to its stop token or limit. This waits for the device."""
        token_ids = torch.stack(self._token_ids, dim=1).tolist()
        if self._needs_logprobs:
            top_ids = torch.stack(self._top_ids, dim=1).tolist()
            top_logprobs = torch.stack(self._top_logprobs, dim=1).tolist()
        for row, completion in enumerate(self._completions):
            for step, token_id in enumerate(token_ids[row][: completion.remaining_tokens]):
                completion.token_ids.append(token_id)
                if completion.prompt.request.logprobs:
                    completion.top_logprobs.append(dict(zip(top_ids[row][step], top_logprobs[row][step], strict=True)))
                if token_id in self._stop_ids:
                    completion.has_stop_token = True
                    break


def select_choices(
    model: ChatModel, prompts: Sequence[Prompt], logits: Tensor, logit_rows: Sequence[int]
) -> Iterator[KeyedReply]:
    """Answer each prompt with one of its choices. A choice's score is the total likelihood of its spellings.

    Args:
        logits: [rows, vocabulary].
        logit_rows: For each token of each prompt's `continuations`, in order, the row of `logits` that predicts it.
    """
    if not prompts:
        return
    target_ids = [token_id for prompt in prompts for token_ids in prompt.continuations for token_id in token_ids]
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    target_logprobs = iter(logprobs[to_device_indices(logit_rows), to_device_indices(target_ids)].tolist())
    for prompt in prompts:
        request = prompt.request
        scores = np.array(
            [
                np.logaddexp.reduce([sum(islice(target_logprobs, len(token_ids))) for token_ids in spellings.values()])
                for spellings in prompt.spellings
            ]
        )
        # The Gumbel-max trick samples from softmax(scores / temperature), and is greedy at a temperature of 0.
        index = np.argmax(scores + request.temperature * prompt.create_rng().gumbel(size=len(scores)))
        choice = request.choices[index]
        reply = Reply(
            llm=model.llm.name,
            text=choice,
            prompt_tokens=len(prompt.tokens),
            completion_tokens=len(prompt.spellings[index][choice]),
            logprobs=[(choice, dict(zip(request.choices, scores.tolist(), strict=True)))] if request.logprobs else [],
        )
        yield prompt.key, reply
