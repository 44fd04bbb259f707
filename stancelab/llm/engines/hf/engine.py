"""The `hf:` engine: the identity of its weights, and the lifetime of its model."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stancelab.cache.weights import get_weights_identity, read_model_config
from stancelab.llm.engine import Engine, Responder
from stancelab.llm.engines.hf.settings import HFSettings

UNDECLARED_DTYPE = "checkpoint"
"""The precision of a model whose config declares none, and which therefore runs in that of its weights."""


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # ROCm
    return True


def _is_gpu_available() -> bool:
    """Return whether models run on CUDA. Without a driver torch is not imported, so a cached job starts quickly."""
    if "torch" not in sys.modules and not _has_cuda_driver():
        return False
    from stancelab.backend.device import get_device

    return get_device().type == "cuda"


class HFEngine(Engine[HFSettings]):
    """Runs a transformers model in this process."""

    settings_class = HFSettings
    runs_in_process = True
    supports_choices = True

    _revision: str | None = None
    _dtype = "auto"

    def get_identity(self) -> dict[str, Any]:
        is_auto = self.llm.dtype == "auto"
        weights = self.resolve_identity(self._fetch_weights_identity, scope="dtype=auto" if is_auto else "")
        self._revision = weights.get("revision")
        self._dtype = weights.get("dtype", "auto") if is_auto else self.llm.dtype
        return {"engine": "hf", "tiles": self.llm.tiles, **weights, "dtype": self._dtype}

    def get_former_identity(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        return identity | {"dtype": "auto"} if self.llm.dtype == "auto" != identity["dtype"] else None

    def _fetch_weights_identity(self) -> dict[str, Any]:
        weights = get_weights_identity(self.llm.model, self.cache)
        return weights | {"dtype": self._resolve_dtype()} if self.llm.dtype == "auto" else weights

    def _resolve_dtype(self) -> str:
        """Return the precision that `auto` selects. All the workers of a Ray cluster use the same one."""
        if not self.llm.ray and not _is_gpu_available():
            return "float32"
        config = read_model_config(self.llm.model)
        sections = config, config.get("text_config") or {}
        dtypes = (section.get(name) for section in sections for name in ("dtype", "torch_dtype"))
        return next((dtype for dtype in dtypes if isinstance(dtype, str)), UNDECLARED_DTYPE)

    @contextmanager
    def start(self) -> Iterator[Responder]:
        from stancelab.llm.engines.hf.model import ChatModel
        from stancelab.llm.engines.hf.responder import process_requests

        llm = self.llm if self._dtype == UNDECLARED_DTYPE else self.llm.model_copy(update={"dtype": self._dtype})
        with closing(ChatModel(llm, self._revision)) as model:
            yield partial(process_requests, model)
