"""Keyword options of the functions that call an LLM, and their resolution into `LLM` objects."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from stancelab.data import DataOptions
from stancelab.llm.settings import LLM, get_settings_class
from stancelab.utils.errors import InputError, validate_fields

PRICE_SETTINGS = ("price_in", "price_out")


class LLMSettingOptions(TypedDict, total=False):
    """The settings of the built-in engines as keywords, for type checkers and editors. None means the default.

    Validation uses the engine's settings class instead, so the settings of a registered engine are accepted too.
    """

    max_tokens: int | None
    temperature: float | None
    image_size: int | None
    concurrency: int | None
    timeout: float | None
    start_timeout: float | None
    attempts: int | None
    price_in: float | None
    price_out: float | None
    base_url: str | Sequence[str] | None
    rpm: float | None
    tpm: float | None
    ray: str | None
    replica_gpus: int | None
    vllm_command: str | None
    vllm_args: str | None
    thinking: bool | None
    batch: bool | None
    reasoning_effort: str | None
    detail: Literal["auto", "low", "high", "original"] | None
    tiles: bool | None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None


class GenerationOptions(DataOptions, LLMSettingOptions, total=False):
    """The options of `load` and the settings of `LLM`."""


def split_options(options: Mapping[str, Any]) -> tuple[DataOptions, dict[str, Any]]:
    """Split `GenerationOptions` into the options of `load` and the LLM settings."""
    data_options = {name: value for name, value in options.items() if name in DataOptions.__optional_keys__}
    llm_settings = {name: value for name, value in options.items() if name not in data_options}
    return cast(DataOptions, data_options), llm_settings


def get_llm_name(llm: str | LLM) -> str:
    """Return the `ENGINE:MODEL` name of `llm`, without any `@URL` suffix."""
    return llm.name if isinstance(llm, LLM) else llm.partition("@http")[0]


def resolve_llm(llm: str | LLM, settings: Mapping[str, Any]) -> LLM:
    """Return `llm` with `settings` applied. Its own settings take precedence."""
    return resolve_llms({"": llm}, settings)[""]


def resolve_llms(llms: Mapping[str, str | LLM], settings: Mapping[str, Any]) -> dict[str, LLM]:
    """Return each task's LLM, with those of the shared `settings` that apply to its engine."""
    if settings.get("name") is not None:
        raise InputError("Pass the LLM's name as llm=, not as name=.")
    engines = {task: get_llm_name(llm).partition(":")[0] for task, llm in llms.items()}
    resolved_llms = {}
    for task, llm in llms.items():
        shared_settings = {
            setting: value
            for setting, value in settings.items()
            if value is not None and engines[task] in _select_engines(setting, list(engines.values()))
        }
        name = get_llm_name(llm)
        values = shared_settings | _get_own_settings(llm)
        resolved_llms[task] = validate_fields(get_settings_class(name), values, f"LLM {name!r}")
    return resolved_llms


def _get_own_settings(llm: str | LLM) -> dict[str, Any]:
    if isinstance(llm, LLM):
        return llm.model_dump(exclude_defaults=True)
    name, separator, address = llm.partition("@http")
    return {"name": name, "base_url": f"http{address}"} if separator else {"name": name}


def _select_engines(setting: str, engines: list[str]) -> list[str]:
    """Return the engines that receive a shared setting. If none accepts it, all do, so that validation reports it."""
    accepting_engines = [engine for engine in engines if setting in get_settings_class(engine).model_fields]
    if setting == "base_url":  # One engine's API key must never be sent to another engine's server.
        accepting_engines = accepting_engines[:1]
    elif setting in PRICE_SETTINGS:
        accepting_engines = [engine for engine in engines if get_settings_class(engine).is_paid_service]
    return accepting_engines or engines
