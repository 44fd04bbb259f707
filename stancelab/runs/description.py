"""What distinguishes runs that are compared: their inputs, their training rows and their settings."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from stancelab.data.provenance import ColumnProvenance
from stancelab.fusion.registry import MODELS
from stancelab.runs.run import Run
from stancelab.runs.systems import ColumnVoterSpec, CombinedSystem, ModelSystem, ZeroShotSystem
from stancelab.utils.errors import InputError


class InputColumn(NamedTuple):
    """A column that a system was given, with its `header` in the table and the LLM that generated it, if known."""

    column: str
    header: str
    llm: str | None

    def __str__(self) -> str:
        return f"{self.header} ({self.llm})" if self.llm else self.header

    def to_dict(self) -> dict[str, Any]:
        return {"column": self.column, "header": self.header, "llm": self.llm}


class Prompt(NamedTuple):
    """A prompt template, with the systems that it instructs or whose input columns it generated."""

    name: str
    text: str
    system_names: list[str]


def list_prompts(runs_by_name: Mapping[str, Run]) -> list[Prompt]:
    """Return each distinct prompt that the runs recorded."""
    system_names = defaultdict(list)
    for name, run in runs_by_name.items():
        prompts = [(source.prompt_name, source.prompt_text) for source in get_input_provenance(run).values()]
        if isinstance(run.system, ZeroShotSystem):
            prompts.append((get_prompt_name(run.system), run.system.prompt_text))
        for prompt in dict.fromkeys(prompts):
            system_names[prompt].append(name)
    return [Prompt(name, text, names) for (name, text), names in system_names.items() if text]


def get_prompt_name(system: ZeroShotSystem) -> str:
    """Return the name of the system's prompt, without the digest of its text."""
    return str(system.settings["prompt"]).rpartition("@")[0]


def get_input_provenance(run: Run) -> dict[str, ColumnProvenance]:
    """Return the LLM and the prompt of each column that the run's system was given and that stancelab generated."""
    system = run.system
    if isinstance(system, CombinedSystem) and isinstance(system.voter, ColumnVoterSpec):
        return system.provenance | system.voter.provenance
    return system.provenance if isinstance(system, ModelSystem) else {}


def get_model_name(run: Run) -> str:
    """Return the model or the LLM that made the run's predictions, or "" if they were made outside stancelab."""
    return run.system.model if isinstance(run.system, ModelSystem) else str(run.system.settings.get("name", ""))


def list_input_columns(run: Run) -> list[InputColumn]:
    """Return the columns that the run's system was given. They are unknown for scored predictions."""
    system, columns = run.system, []
    if isinstance(system, ZeroShotSystem):
        columns = ["text", "context"] if system.settings.get("text_only") else ["text", "context", "image"]
        columns = [column for column in columns if run.rows[column].any()]
    elif isinstance(system, ModelSystem):
        encoder_roles = system.encoder_digests | system.units[0].fold_encoder_digests
        is_joint = system.model in MODELS and MODELS[system.model].is_joint
        has_image = "image_encoder" in encoder_roles or (is_joint and system.has_images)
        is_input = {"text": "text_encoder" in encoder_roles, "image": has_image}
        columns = [*filter(is_input.get, is_input), *system.use]
        if isinstance(system, CombinedSystem) and isinstance(system.voter, ColumnVoterSpec):
            columns += system.voter.columns
    headers, provenance = run.record.data.headers, get_input_provenance(run)
    return [
        InputColumn(name, headers.get(name, name), provenance[name].llm_name if name in provenance else None)
        for name in dict.fromkeys(columns)
    ]


def count_train_rows(run: Run) -> int | None:
    """Return the number of training rows, or None if the run has no model or did not record them."""
    if not isinstance(run.system, ModelSystem):
        return None
    try:
        return run.system.train_row_count or int((run.seen_rows["split"] == "train").sum()) or None
    except InputError:
        return None


def get_run_settings(run: Run) -> dict[str, Any]:
    """Return the settings, seeds, protocol and hardware of `run`. One that varies between folds is a dict by fold."""
    system = run.system
    if not isinstance(system, ModelSystem):
        return system.settings
    settings = system.settings | {"seeds": ",".join(map(str, system.seeds)), "protocol": system.protocol}
    for name in system.units[0].fold_settings:
        settings[name] = {unit.fold_name: unit.fold_settings[name] for unit in system.units}
    hardware = {
        "device": {unit.device for unit in system.units},
        "precision": {unit.precision for unit in system.units},
    }
    for name, values in hardware.items():
        if known_values := sorted(filter(None, values)):
            settings[name] = ",".join(known_values)
    return settings


def find_differing_settings(runs_by_name: Mapping[str, Run]) -> dict[str, dict[str, Any]]:
    """Return, for each run, its settings that differ between its folds or from a comparable run's.

    Trained models are compared on the settings that both have. An LLM's record omits defaults, which become None.
    Its codebook is part of its prompt, so it counts as a setting.
    """
    settings = {name: get_run_settings(run) for name, run in runs_by_name.items()}
    llm_names = [name for name, run in runs_by_name.items() if isinstance(run.system, ZeroShotSystem)]
    llm_defaults = dict.fromkeys(key for name in llm_names for key in settings[name])
    llm_runs = sorted(map(runs_by_name.__getitem__, llm_names), key=lambda run: (run.record.created, run.directory))
    codebooks = list(dict.fromkeys(run.codebook.model_dump_json() for run in llm_runs))
    for name in llm_names:
        codebook_version = codebooks.index(runs_by_name[name].codebook.model_dump_json()) + 1
        settings[name] = llm_defaults | settings[name] | {"codebook": f"version {codebook_version}"}

    def is_different(name: str, key: str, value: object) -> bool:
        system = runs_by_name[name].system
        if isinstance(system, ModelSystem) and key in system.units[0].fold_settings:
            return True
        peers = (settings[other] for other in settings if (other in llm_names) == (name in llm_names))
        return any(peer.get(key, value) != value for peer in peers)

    return {
        name: {key: value for key, value in run_settings.items() if is_different(name, key, value)}
        for name, run_settings in settings.items()
    }


def format_setting(value: object) -> str:
    """Format `value`, shortening an absolute path to its last two components."""
    if isinstance(value, dict):
        return ", ".join(f"{format_setting(item)} for {key}" for key, item in value.items()) or "none"
    text = "default" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return "/".join(text.split("/")[-2:]) if text.startswith("/") else text


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as `NAME=VALUE` pairs."""
    return "; ".join(f"{name}={format_setting(value)}" for name, value in settings.items())
