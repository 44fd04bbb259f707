"""The `nli:` engine: the identity of its weights, and the lifetime of its model."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from stancelab.cache.weights import get_weights_identity
from stancelab.llm.engine import Engine, Responder
from stancelab.llm.engines.nli.settings import NLISettings
from stancelab.llm.engines.nli.task import NLITask
from stancelab.llm.task import Task

logger = logging.getLogger(__name__)


class NLIEngine(Engine[NLISettings]):
    """Runs a natural language inference model in this process, in float32."""

    settings_class = NLISettings
    runs_in_process = True
    supports_choices = True

    _revision: str | None = None

    @classmethod
    def adapt_task(cls, task: Task, llm: NLISettings) -> Task:
        return NLITask.from_task(task)

    def get_identity(self) -> dict[str, Any]:
        weights = self.resolve_identity(lambda: get_weights_identity(self.llm.model, self.cache))
        self._revision = weights.get("revision")
        return {
            "engine": "nli",
            **weights,
            "entailment_threshold": self.llm.entailment_threshold,
            "calibration_temperature": self.llm.calibration_temperature,
        }

    @contextmanager
    def start(self) -> Iterator[Responder]:
        from stancelab.llm.engines.nli.model import NLIModel

        logger.info(f"{self.llm.name} reads only the text of a post, and no image.")
        with closing(NLIModel(self.llm, self._revision)) as model:
            yield model.process_requests
