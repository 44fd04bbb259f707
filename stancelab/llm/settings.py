"""An LLM's name and settings. Each engine declares its own settings in a subclass of `LLM`."""

from typing import Annotated, Any, ClassVar, Final, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stancelab.llm.registry import ENGINES

AFFECTS_REPLIES: Final = object()
"""Marks a setting that changes replies, as in `tiles: Annotated[bool, AFFECTS_REPLIES] = False`.

Marked settings are stored in runs and reused by `predict`, so never mark an address, a command or a credential.
"""


class LLM(BaseModel):
    """An LLM and its settings. Every function that takes `llm="ENGINE:MODEL"` also takes the settings as keywords.

    The fields of this class apply to every engine. Like `pathlib.Path`, the constructor returns an instance of a
    subclass: the `settings_class` of the named engine, which adds that engine's own settings.

    Example:
        >>> llm = stancelab.LLM(name="vllm:Qwen/Qwen2.5-VL-7B-Instruct", base_url="http://localhost:8000/v1")
        >>> stancelab.generate("posts.csv", llm, out="out.csv")
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    is_paid_service: ClassVar[bool] = False
    """Whether shared prices apply to this engine alone, when a command also uses engines that are not paid."""

    name: Annotated[str, AFFECTS_REPLIES] = Field(description="`hf:MODEL`, `vllm:MODEL` or `openai:MODEL`.")
    max_tokens: Annotated[int | None, AFFECTS_REPLIES] = Field(
        None, ge=1, description="Maximum length of a reply. It overrides each task's own limit."
    )
    temperature: Annotated[float | None, AFFECTS_REPLIES] = Field(
        None, ge=0, le=2, description="Sampling temperature: by default 0, or 0.7 when sampling several replies."
    )
    image_size: Annotated[int, AFFECTS_REPLIES] = Field(
        1024, ge=64, le=4096, description="Maximum width and height, in pixels, of an image in a request."
    )
    concurrency: int | None = Field(
        None, ge=1, le=4096, description="Maximum number of concurrent requests (vLLM 64, OpenAI 32)."
    )
    timeout: float = Field(600, gt=0, description="Seconds to wait for a server's reply.")
    start_timeout: float = Field(1800, gt=0, description="Seconds to wait for a server that stancelab starts.")
    attempts: int = Field(5, ge=1, le=20, description="Maximum number of attempts after transient errors.")
    price_in: float | None = Field(None, ge=0, description="Price per million prompt tokens.")
    price_out: float | None = Field(None, ge=0, description="Price per million completion tokens.")

    def __new__(cls, /, **settings: Any) -> Self:
        settings_class: Any = get_settings_class(str(settings.get("name"))) if cls is LLM else cls
        return object.__new__(settings_class)

    @property
    def engine(self) -> str:
        return self.name.partition(":")[0]

    @property
    def model(self) -> str:
        return self.name.partition(":")[2]

    @property
    def has_prices(self) -> bool:
        return self.price_in is not None

    @classmethod
    def get_reply_setting_names(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if AFFECTS_REPLIES in field.metadata}

    def get_reply_settings(self) -> dict[str, Any]:
        """Return the name and the non-default settings that change replies, as runs and tables store them."""
        return self.model_dump(include=self.get_reply_setting_names(), exclude_defaults=True)

    def with_ray(self, address: str | None) -> Self:
        """Return this LLM configured for the Ray cluster at `address`, or unchanged if it cannot run on a cluster."""
        return self

    @model_validator(mode="before")
    @classmethod
    def _check_engine_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Check the name, and reject a setting of another engine unless it has its default value."""
        engine, _, model = str(values.get("name")).partition(":")
        if engine not in ENGINES or not model.strip():
            raise ValueError(f"the name must be ENGINE:MODEL, where ENGINE is one of {', '.join(ENGINES)}")
        values = dict(values)
        for setting in [setting for setting in values if setting not in cls.model_fields]:
            fields = {
                f"{engine}:": settings_class.model_fields[setting]
                for engine, settings_class in get_settings_classes().items()
                if setting in settings_class.model_fields
            }
            if any(field.default == values[setting] for field in fields.values()):
                del values[setting]
            elif fields:
                raise ValueError(f"{setting} is only for {' and '.join(fields)}")
        return values

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        if (self.price_in is None) != (self.price_out is None):
            raise ValueError("price_in and price_out must be set together")
        return self


class RaySettings(LLM):
    """The settings of an engine whose model can run as replicas on a Ray cluster."""

    ray: str | None = Field(None, description="Address of a Ray cluster on which to run replicas of the model.")
    replica_gpus: int = Field(1, ge=1, description="Number of GPUs for each replica.")

    def with_ray(self, address: str | None) -> Self:
        return self.model_copy(update={"ray": address}) if address and not self.has_prices else self

    @model_validator(mode="after")
    def _check_ray_has_no_prices(self) -> Self:
        if self.ray and self.has_prices:
            raise ValueError("ray runs the model on a cluster's workers, so it takes no price_in or price_out")
        return self


def get_settings_class(name: str) -> type[LLM]:
    """Return the settings class for the LLM `name`. For an unknown engine that is `LLM`, which rejects the name."""
    engine = name.partition(":")[0]
    settings_class: type[LLM] = ENGINES[engine].settings_class if engine in ENGINES else LLM
    return settings_class


def get_settings_classes() -> dict[str, type[LLM]]:
    """Return the settings class of every engine, by engine name."""
    return {engine: get_settings_class(engine) for engine in ENGINES}
