"""What the models of one command or classifier share, so that it is loaded or computed once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakValueDictionary

from stancelab.cache import Cache
from stancelab.data.images import ImageFile


class Preprocessor(Protocol):
    def clear(self) -> None:
        """Release the results that are kept for reuse."""


class SharedResources:
    """Frozen encoders, tokenized texts and decoded images, for every model that is built with this object."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.is_caching = True
        self.expected_images: Sequence[ImageFile] = ()
        """The images that the next model will read. Its encoder starts to decode them before it loads its weights."""
        self.retained_models: list[Any] = []
        """The frozen models of the last model that was built, until another is loaded."""
        self._frozen_models: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._preprocessors: dict[Hashable, Any] = {}
        self.has_logged_device = False

    def get_frozen_model[T](self, key: Hashable, load: Callable[[], T]) -> T:
        if (model := self._frozen_models.get(key)) is None:
            self.retained_models = []
            model = self._frozen_models[key] = load()
        return model

    def get_preprocessor[T: Preprocessor](self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._preprocessors:
            self._preprocessors[key] = create()
        preprocessor: T = self._preprocessors[key]
        return preprocessor

    def clear_inputs(self) -> None:
        """Release the tokens, pixels and hidden states that are kept for reuse."""
        for preprocessor in self._preprocessors.values():
            preprocessor.clear()

    @contextmanager
    def disable_caching(self) -> Iterator[None]:
        """Run every layer of every encoder, as for a post that was never seen."""
        self.is_caching = False
        try:
            yield
        finally:
            self.is_caching = True
