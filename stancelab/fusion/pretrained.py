"""A pretrained model's files, pinned to one revision."""

from pathlib import Path
from typing import Any

import torch
import transformers

from stancelab.backend.loading import load_quietly
from stancelab.cache import Cache
from stancelab.cache.weights import compute_model_digest
from stancelab.fusion.settings import ENCODERS
from stancelab.utils.errors import InputError


class Pretrained:
    """A model by short name, Hugging Face ID, `ID@REVISION` or directory. `digest` identifies its weights."""

    def __init__(self, name: str, cache: Cache) -> None:
        self.name = ENCODERS.get(name, name)
        self.digest = compute_model_digest(self.name, cache)
        hub_id, _, self.revision = self.digest.partition("@")
        self._source = hub_id if self.revision else Path(self.name).expanduser()
        self.config = self.load(transformers.AutoConfig)

    def load(self, loader_class: Any, **options: Any) -> Any:
        """Load the config, tokenizer or processor with `loader_class.from_pretrained`."""
        with load_quietly(self.name, InputError):
            return loader_class.from_pretrained(
                self._source, revision=self.revision or None, trust_remote_code=False, **options
            )

    def load_model(self, model_class: Any, **options: Any) -> Any:
        """Load the model in float32. Hub kernels are disabled, since they would download native code on a GPU."""
        # A frozen model is loaded for the first seed only, so loading must not advance the random generator.
        with torch.random.fork_rng(devices=[]):
            return self.load(model_class, dtype=torch.float32, use_kernels=False, **options)
