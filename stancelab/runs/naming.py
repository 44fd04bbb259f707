"""Unique display names for runs that are shown together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stancelab.runs.description import (
    count_train_rows,
    format_setting,
    get_input_provenance,
    get_prompt_name,
    get_run_settings,
)
from stancelab.runs.run import Run
from stancelab.runs.systems import ModelSystem, TrainedSystem, ZeroShotSystem
from stancelab.utils.files import compute_digest


def get_unique_names(runs: Sequence[Run]) -> list[str]:
    """Return each run's name. Runs with one name get what differs between them, as in `tmpt [rationale=vllm:m]`."""
    names = {}
    for name in {run.name for run in runs}:
        namesakes = sorted(
            (run for run in runs if run.name == name), key=lambda run: (run.record.created, run.directory)
        )
        for run, differences in zip(namesakes, _list_differences(namesakes), strict=True):
            names[run.directory] = f"{name} [{', '.join(differences)}]" if differences else name
    return [names[run.directory] for run in runs]


def qualify_table_names(runs: Sequence[Run]) -> list[Run]:
    """Return `runs`, with its directory before the name of each table that shares that name with another file."""
    files = {(run.record.data.name, run.record.data.directory_name) for run in runs if run.record.data.directory_name}
    file_counts = Counter(name for name, _ in files)

    def qualify_table_name(run: Run) -> Run:
        data = run.record.data
        if not data.directory_name or file_counts[data.name] == 1:
            return run
        data = data.model_copy(update={"name": f"{data.directory_name}/{data.name}"})
        return replace(run, record=run.record.model_copy(update={"data": data}))

    return list(map(qualify_table_name, runs))


def _list_differences(runs: Sequence[Run]) -> list[list[str]]:
    """Return `KEY=VALUE` pairs that identify each of `runs`. Contents without a name are numbered in their order."""
    if len(runs) == 1:
        return [[]]
    properties = list(map(_describe_run, runs))
    differences = [
        [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in properties)]
        for own in properties
    ]
    contents = list(map(_compute_content_digests, runs))
    for key in dict.fromkeys(key for digests in contents for key in digests):
        previous = list(map(tuple, differences))
        for index, own in enumerate(contents):
            peers = [other for other, pairs in zip(contents, previous, strict=True) if pairs == previous[index]]
            if len(versions := list(dict.fromkeys(peer.get(key) for peer in peers))) > 1:
                differences[index].append(f"{key}=version {versions.index(own.get(key)) + 1}")
    return differences


def _describe_run(run: Run) -> dict[str, str]:
    """Return the properties of `run` that have a readable value."""
    properties = {"data": run.record.data.name}
    if isinstance(run.system, ModelSystem):
        properties |= {"model": run.system.model, "use": ",".join(run.system.use) or "none"}
        properties |= {f"{name} column": run.record.data.headers.get(name, name) for name in run.system.use}
        properties["train_rows"] = str(count_train_rows(run) or "unknown")
    for name, provenance in get_input_provenance(run).items():
        properties |= {name: provenance.llm_name, f"{name} prompt": provenance.prompt_name or "unknown"}
        llm_settings = {key: value for key, value in provenance.llm_settings.items() if key != "name"}
        properties |= {f"{name} {key}": format_setting(value) for key, value in llm_settings.items()}
    settings = {key: value for key, value in get_run_settings(run).items() if key not in ("device", "precision")}
    properties |= {key: _format_setting(value) for key, value in settings.items()}
    if isinstance(run.system, ZeroShotSystem):
        properties["prompt"] = get_prompt_name(run.system)
    return properties


def _compute_content_digests(run: Run) -> dict[str, str]:
    """Return a digest of each content that may differ between runs with equal properties, causes before effects."""
    system = run.system
    contents: dict[str, object] = {"prompt": system.prompt_text} if isinstance(system, ZeroShotSystem) else {}
    contents |= {f"{name} prompt": provenance.prompt_text for name, provenance in get_input_provenance(run).items()}
    contents |= {"codebook": run.codebook.model_dump(), "settings": system.settings}
    if isinstance(system, ModelSystem):
        contents |= {f"{name} text": run.rows[name].tolist() for name in system.use if name in run.rows}
        contents |= {"pretrained weights": system.encoder_digests}
    if isinstance(system, TrainedSystem):
        contents["training data"] = system.training_fingerprint
    contents |= {"predictions": run.predictions.to_csv(), "directory": str(run.directory)}
    return {key: compute_digest(content) for key, content in contents.items()}


def _format_setting(value: object) -> str:
    """Format `value`, shortening a path or a hub ID to its last component."""
    return "per fold" if isinstance(value, dict) and value else format_setting(value).rpartition("/")[2]
