"""The schema of an experiment file. The field names are its TOML keys."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from stancelab.data import DataOptions
from stancelab.data.benchmarks import BENCHMARKS, DOWNLOADS
from stancelab.data.codebook import find_bundled_codebook
from stancelab.fusion.settings import ENCODERS
from stancelab.llm.options import resolve_llm
from stancelab.llm.settings import LLM
from stancelab.runs.store import parse_run_name
from stancelab.utils.errors import validate_fields
from stancelab.utils.files import read_toml

type RunName = Annotated[str, Field(pattern=r"\S"), AfterValidator(parse_run_name)]
type PathKind = Literal["data", "codebooks", "prompts", "pictures", "encoders"]
type PathConverter = Callable[[PathKind, str], str]
"""Returns the replacement of a path. An encoder that it is given may be a Hugging Face ID instead."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DataSection(_Section):
    """`[data]`: the table, with the options of `load`."""

    path: str | list[str]
    target: str | list[str] | None = None
    targets: list[str] = []
    """If not empty, only the rows with these targets are used."""
    text_columns: list[str] | None = None
    image_pattern: str | None = None
    line_break: str | None = None
    codebook: str | None = None
    columns: dict[str, str] = {}
    limit: int | None = None
    split_seed: int = 0
    encoding: str | None = None
    skip_bad: bool = False

    @property
    def data_options(self) -> DataOptions:
        return DataOptions(
            target=self.target,
            text_columns=self.text_columns,
            image_pattern=self.image_pattern,
            line_break=self.line_break,
            codebook=self.codebook,
            columns=self.columns,
            limit=self.limit,
            split_seed=self.split_seed,
            encoding=self.encoding,
        )


class LLMSection(_Section):
    """The keys that select an LLM."""

    llm: str | None = None
    llm_settings: dict[str, Any] = {}

    def resolve_llm(self, ray_address: str | None = None) -> LLM:
        return resolve_llm(str(self.llm), self.llm_settings).with_ray(ray_address)


class GenerateSection(LLMSection):
    """`[[generate]]`: the columns that one LLM writes, with the options of `generate`."""

    llm: str
    tasks: list[str] = ["rationale"]
    prompts: dict[str, str] = {}
    output_column: str | None = None
    question: str | None = None
    answers: dict[str, list[str]] = {}
    text_only: bool = False


class VerdictSection(LLMSection):
    """The keys that request verdicts from an LLM, which are options of `zeroshot`."""

    cot: bool = False
    text_only: bool = False
    samples: int = Field(1, ge=1, le=100)
    prompt: str | None = None


class CombineSection(VerdictSection):
    """`[system.combine]`: the `llm`, or the `verdicts` columns, that a trained model is combined with."""

    name: RunName | None = None
    verdicts: list[str] = []
    rule: str = "weighted"

    @model_validator(mode="after")
    def _check_has_one_voter(self) -> Self:
        has_llm_keys = bool(self.model_fields_set & VerdictSection.model_fields.keys())
        if not (self.llm or self.verdicts) or (has_llm_keys and self.verdicts):
            raise ValueError("give either `llm`, with any of its options, or `verdicts`")
        return self


class _ZeroShotKeys(VerdictSection):
    num_fewshot: int = Field(0, ge=0)
    eval_split: Literal["test", "dev", "labelled"] | None = None


class _ModelKeys(_Section):
    model: str | None = None
    use: list[str] | None = None
    protocol: str | None = None
    seeds: list[int] | None = None
    cv_folds: int | None = Field(None, ge=2)
    train_fraction: float = Field(1.0, gt=0, le=1)
    set: dict[str, Any] = {}
    grid: dict[str, list[Any]] = {}
    combine: CombineSection | None = None


class SystemSection(_ZeroShotKeys, _ModelKeys):
    """`[[system]]`: a zero-shot `llm`, or a trained `model` that may also be combined with verdicts."""

    name: RunName | None = None

    @model_validator(mode="after")
    def _check_has_one_kind(self) -> Self:
        llm_keys, model_keys = _ZeroShotKeys.model_fields.keys(), _ModelKeys.model_fields.keys()
        if not (self.model or self.llm) or (self.model_fields_set & llm_keys and self.model_fields_set & model_keys):
            raise ValueError(f"give either `llm`, or `model` with any of {', '.join(sorted(model_keys - {'model'}))}")
        if empty_settings := [name for name, values in self.grid.items() if not values]:
            raise ValueError(f"grid.{empty_settings[0]} needs at least one value")
        return self

    def expand_grid(self, shared_settings: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the model's settings at each point of `grid`, which has one point if it is empty."""
        return [
            shared_settings | self.set | dict(zip(self.grid, values, strict=True))
            for values in product(*self.grid.values())
        ]


class Experiment(_Section):
    """An experiment file. `seeds`, `protocol`, `cv_folds` and `set` are the defaults of every trained system."""

    seeds: list[int] = [1]
    protocol: str = "pooled"
    cv_folds: int | None = Field(None, ge=2)
    metric: str = "macro_f1"
    baseline: RunName | None = None
    contrasts: list[tuple[RunName, RunName]] = []
    max_cost: float | None = Field(None, ge=0)
    set: dict[str, Any] = {}
    data: DataSection
    generate: list[GenerateSection] = []
    system: list[SystemSection] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the file at `path`. Its relative paths are resolved against its own directory."""

        def resolve_path(kind: PathKind, name: str) -> str:
            resolved_path = path.parent / Path(name).expanduser()
            return name if kind == "encoders" and not resolved_path.is_dir() else str(resolved_path)

        experiment = validate_fields(cls, read_toml(path), str(path))
        experiment.convert_paths(resolve_path)
        return experiment

    @property
    def verdict_sections(self) -> list[VerdictSection]:
        """The zero-shot systems, and the combinations with an LLM."""
        return [section for system in self.system for section in (system, system.combine) if section and section.llm]

    @property
    def llm_sections(self) -> list[LLMSection]:
        return [*self.generate, *self.verdict_sections]

    def get_scored_split(self, section: SystemSection) -> str:
        """Return the rows that the systems of `section` are scored on: `test`, `dev` or `labelled`."""
        return section.eval_split or ("labelled" if section.cv_folds or self.cv_folds else "test")

    def convert_paths(self, convert: PathConverter) -> None:
        """Replace every path in the file with the result of `convert`."""
        data = self.data
        paths = [
            _convert_data_path(path, convert) for path in ([data.path] if isinstance(data.path, str) else data.path)
        ]
        data.path = paths[0] if len(paths) == 1 else paths
        if data.codebook and not find_bundled_codebook(data.codebook):
            data.codebook = convert("codebooks", data.codebook)
        for generate_section in self.generate:
            prompts = generate_section.prompts
            prompts |= {task: convert("prompts", path) for task, path in prompts.items()}
        for section in self.verdict_sections:
            if section.prompt:
                section.prompt = convert("prompts", section.prompt)
        for settings in self.set, *(settings for system in self.system for settings in (system.set, system.grid)):
            settings |= {name: _convert_setting(name, value, convert) for name, value in settings.items()}


def _convert_data_path(path: str, convert: PathConverter) -> str:
    benchmark, separator, directory = path.partition(":")
    if separator and benchmark in BENCHMARKS:
        return f"{benchmark}:{convert('data', directory)}"
    return path if path in DOWNLOADS else convert("data", path)


def _convert_setting(name: str, value: Any, convert: PathConverter) -> Any:
    """Convert the paths in the `value` of a model's setting, or in its list of values in a grid."""
    match value:
        case list():
            return [_convert_setting(name, item, convert) for item in value]
        case dict() if name == "target_pictures":
            return {target: convert("pictures", str(path)) for target, path in value.items()}
        case str() if name.endswith("_encoder") and value not in ENCODERS:
            return convert("encoders", value)
    return value
