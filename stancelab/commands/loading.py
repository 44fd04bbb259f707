"""Load the trained models of a run, of an exported directory or of a hub repository."""

from itertools import compress
from pathlib import Path

from stancelab.data.identity import compute_post_digests
from stancelab.fusion.hub import is_hub_id
from stancelab.fusion.manifest import MANIFEST_FILE
from stancelab.fusion.member import Member
from stancelab.fusion.predictor import Predictor
from stancelab.fusion.serialization import load_predictor
from stancelab.fusion.spec import ModelSpec
from stancelab.runs.layout import WEIGHTS_FILE
from stancelab.runs.record import RUN_RECORD_FILE
from stancelab.runs.run import Run
from stancelab.runs.systems import CombinedSystem, ModelSystem
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike


def open_model(source: PathLike) -> tuple[Predictor, CombinedSystem | None]:
    """Return the predictor of a run, an export or a hub ID, and the system if `source` is a combined run."""
    if is_exported_model(source):
        return load_predictor(source), None
    run = Run.open(source)
    return create_predictor(run), run.system if isinstance(run.system, CombinedSystem) else None


def is_exported_model(source: PathLike) -> bool:
    """Return whether `source` names an export, on the hub or in a directory. It has no record of its posts."""
    return is_hub_id(source) or is_export_directory(source)


def is_export_directory(source: PathLike) -> bool:
    """Return whether `source` is the directory of an exported model, as opposed to that of a run."""
    path = Path(source).expanduser()
    return (path / MANIFEST_FILE).exists() and not (path / RUN_RECORD_FILE).exists()


def create_predictor(run: Run) -> Predictor:
    """Return the models of a trained or combined run as a predictor. Their weights are not loaded yet."""
    system = run.system
    if not isinstance(system, ModelSystem):
        raise InputError(f"{run.directory} holds no trained model. An LLM labels a table with `zeroshot --out FILE`.")
    held_out_posts = _list_held_out_posts(run, system) if run.is_cross_validated else {}
    return Predictor(
        name=run.name,
        spec=ModelSpec.create(system.model, system.required_columns, system.settings, system.protocol),
        codebook=run.codebook,
        members=[
            Member(
                unit.target,
                unit.seed,
                unit.dataset_info,
                run.get_unit_directory(unit) / WEIGHTS_FILE,
                unit.dev_macro_f1,
                unit.checksums.get(WEIGHTS_FILE),
                unit.fold_settings,
                unit.fold_encoder_digests,
                held_out_posts.get(unit.fold_name, frozenset()),
            )
            for unit in system.units
        ],
        encoder_digests=system.encoder_digests,
        provenance=system.provenance,
        has_text=bool(run.rows["text"].any()),
        test_metrics=run.metrics,
        test_row_count=run.record.data.test_row_count,
    )


def _list_held_out_posts(run: Run, system: ModelSystem) -> dict[str, frozenset[str]]:
    """Return the digests of the posts that each fold was tested on, by the fold's name."""
    digests, units = compute_post_digests(run.rows), {unit.fold_name: unit for unit in system.units}
    return {name: frozenset(compress(digests, run.get_test_mask(unit))) for name, unit in units.items()}
