"""Build the help texts that list what is registered. Each function imports its registry when it is called."""


def describe_models() -> str:
    from stancelab.fusion.registry import MODELS

    return f"the model, by default the first of: {', '.join(MODELS)}"


def describe_tasks() -> str:
    from stancelab.reasoning.registry import TASKS

    return f"comma-separated tasks, by default the first of: {', '.join(TASKS)}"


def describe_engines() -> str:
    from stancelab.llm.registry import ENGINES

    return f"the LLM, as ENGINE:MODEL, where ENGINE is one of: {', '.join(ENGINES)}"


def describe_benchmarks() -> str:
    from stancelab.data.benchmarks import BENCHMARKS, DOWNLOADS

    names = [f"{name}[:DIR]" if name in DOWNLOADS else f"{name}:DIR" for name in BENCHMARKS]
    return f"a table file, a quoted glob, several of those, or a benchmark: {', '.join(names)}"


def describe_llm_settings() -> str:
    from stancelab.llm.settings import get_settings_classes

    names = {name for settings_class in get_settings_classes().values() for name in settings_class.model_fields}
    return f"any setting of the LLM; repeatable. The keys are: {', '.join(sorted(names - {'name'}))}"


def describe_llm_setting(name: str) -> str:
    """Return the description of the LLM setting `name`, with the engines that have it unless all do."""
    from stancelab.llm.settings import LLM, get_settings_classes

    fields = {
        f"{engine}:": settings_class.model_fields[name]
        for engine, settings_class in get_settings_classes().items()
        if name in settings_class.model_fields
    }
    description = (next(iter(fields.values())).description or "").removesuffix(".")
    description = description[:1].lower() + description[1:]
    return description if name in LLM.model_fields else f"{description} (for {' and '.join(fields)})"
