"""The engines, by the prefix of an `ENGINE:MODEL` name."""

from typing import Any

from stancelab.utils.registry import Registry

# The values are `Engine` subclasses. They are not annotated as such because `Engine` depends on this module.
ENGINES = Registry[type[Any]](
    "engine",
    {
        "hf": "stancelab.llm.engines.hf.engine:HFEngine",
        "vllm": "stancelab.llm.engines.vllm.engine:VLLMEngine",
        "openai": "stancelab.llm.engines.openai:OpenAIEngine",
        "nli": "stancelab.llm.engines.nli.engine:NLIEngine",
    },
)


def register_engine(name: str, engine_class: type[Any]) -> None:
    """Make an engine available as `llm="NAME:MODEL"` in this process.

    An installed package uses an entry point in the group `stancelab.engines` instead.

    Args:
        name: The prefix that selects the engine.
        engine_class: A subclass of `Engine`.

    Example:
        >>> stancelab.register_engine("keyword", KeywordEngine)
        >>> stancelab.generate("posts.csv", "keyword:baseline")
    """
    ENGINES.register(name, engine_class)
