"""Load Hugging Face models without their load reports."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging

from stancelab.utils.errors import StancelabError


@contextmanager
def load_quietly(name: str, error_class: type[StancelabError]) -> Iterator[None]:
    """Hide transformers' load reports, and raise a failed load as one `error_class`. Download bars stay."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda create, args, kwargs: create(*args, **kwargs | {"disable": True}))
    try:
        yield
    except (OSError, ValueError, ImportError, KeyError) as error:
        raise error_class(f"Cannot load the model {name}: {' '.join(str(error).split())[:400]}") from None
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(verbosity)
