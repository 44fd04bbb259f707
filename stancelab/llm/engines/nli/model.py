"""Score premises against hypotheses in batches, and turn the scores into replies."""

from collections.abc import Iterator
from itertools import batched, islice
from typing import Any

import torch
import transformers

from stancelab.backend.deberta import limit_relative_positions
from stancelab.backend.device import copy_to_device, get_device, get_device_kind, log_device
from stancelab.backend.loading import load_quietly
from stancelab.backend.memory import release_memory, run_in_parts
from stancelab.cache.weights import find_model_directory
from stancelab.llm.engines.nli.settings import NLISettings
from stancelab.llm.job import Job
from stancelab.llm.messages import Reply, Request
from stancelab.utils.errors import EngineError, format_list

MAX_TOKEN_COUNT = 512
MAX_PREMISE_LENGTH = 20 * MAX_TOKEN_COUNT
"""The number of a premise's characters that are tokenized."""
BATCH_TOKEN_COUNTS = {"cpu": 1024, "gpu": 16384}
SORT_WINDOW_SIZE = 2048
"""The number of requests that are sorted by length together."""

type Pair = dict[str, list[int]]
"""The tokenizer's output for a premise and one hypothesis."""


class NLIModel:
    """A sequence classifier that has an entailment class, on the device."""

    def __init__(self, llm: NLISettings, revision: str | None) -> None:
        self._llm = llm
        source = str(find_model_directory(llm.model) or llm.model)
        with load_quietly(source, EngineError):
            config = transformers.AutoConfig.from_pretrained(source, revision=revision)
            self._entailment_index = _find_entailment_index(config, llm.model)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision)
            self._module = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, revision=revision, dtype=torch.float32, use_kernels=False
            )
        self._module.to(get_device()).eval()
        self._max_token_count = min(MAX_TOKEN_COUNT, self._tokenizer.model_max_length, config.max_position_embeddings)
        limit_relative_positions(self._module.base_model)
        log_device(llm.name)

    def close(self) -> None:
        del self._module
        release_memory()

    def process_requests(self, requests: dict[str, Request], job: Job) -> None:
        """Record a reply in `job` for each request that its budget allows."""
        for keys in batched(filter(job.reserve_budget, requests), SORT_WINDOW_SIZE, strict=False):
            for batch in _split_by_length({key: self._tokenize_pairs(requests[key]) for key in keys}):
                all_pairs = [pair for pairs in batch.values() for pair in pairs]
                log_odds = iter(torch.cat(run_in_parts(self._compute_log_odds, all_pairs)).tolist())
                for key, pairs in batch.items():
                    job.record_reply(key, self._create_reply(requests[key], pairs, list(islice(log_odds, len(pairs)))))

    def _tokenize_pairs(self, request: Request) -> list[Pair]:
        premise, *hypotheses = request.texts
        options = {"truncation": True, "max_length": self._max_token_count, "split_special_tokens": True}
        return [dict(self._tokenizer(premise[:MAX_PREMISE_LENGTH], hypothesis, **options)) for hypothesis in hypotheses]

    @torch.inference_mode()
    def _compute_log_odds(self, pairs: list[Pair]) -> torch.Tensor:
        """Return each pair's log-odds of entailment, against all the other classes."""
        inputs = self._tokenizer.pad(pairs, return_tensors="pt")
        logits = self._module(**{name: copy_to_device(tensor) for name, tensor in inputs.items()}).logits.cpu()
        is_entailment = torch.arange(logits.shape[1]) == self._entailment_index
        log_odds: torch.Tensor = logits[:, self._entailment_index] - logits[:, ~is_entailment].logsumexp(1)
        return log_odds

    def _create_reply(self, request: Request, pairs: list[Pair], log_odds: list[float]) -> Reply:
        scores = torch.tensor([*log_odds, self._llm.entailment_threshold][: len(request.choices)])
        logprobs = (scores / self._llm.calibration_temperature).log_softmax(0).tolist()
        choice = request.choices[int(scores.argmax())]
        return Reply(
            self._llm.name,
            choice,
            prompt_tokens=sum(len(pair["input_ids"]) for pair in pairs),
            logprobs=[(choice, dict(zip(request.choices, logprobs, strict=True)))],
        )


def _find_entailment_index(config: Any, model: str) -> int:
    for index, name in config.id2label.items():
        if name.casefold().startswith("entail") and len(config.id2label) > 1:
            return int(index)
    classes = format_list(list(config.id2label.values()))
    raise EngineError(f"{model} is not an NLI model: it has no entailment class, only {classes}.")


def _split_by_length(pairs_by_key: dict[str, list[Pair]]) -> Iterator[dict[str, list[Pair]]]:
    """Yield batches of requests of similar length, each with about the device's number of tokens."""
    token_counts = {key: sum(len(pair["input_ids"]) for pair in pairs) for key, pairs in pairs_by_key.items()}
    batch: dict[str, list[Pair]] = {}
    for key in sorted(pairs_by_key, key=token_counts.__getitem__):
        if batch and (len(batch) + 1) * token_counts[key] > BATCH_TOKEN_COUNTS[get_device_kind()]:
            yield batch
            batch = {}
        batch[key] = pairs_by_key[key]
    yield batch
