"""What the released version finished training is not trained again."""

from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.compatibility.snapshots import RUNS, load_snapshot

# The directory name of `encoder_directories` depends on the absolute path at which it was trained.
TRAINED_RUNS = [name for name, run in RUNS.items() if run["kind"] == "trained" and name != "encoder_directories"]


@pytest.fixture
def optimizer_steps():
    steps = []
    with register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: steps.append(type(optimizer))):
        yield steps


def get_weight_files():
    return {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.safetensors")}


@pytest.mark.parametrize("name", TRAINED_RUNS)
def test_train_returns_the_stored_run(name, run_json_command, optimizer_steps):
    weight_files = get_weight_files()
    output = run_json_command(f"{RUNS[name]['command']} --cache empty")
    assert optimizer_steps == []
    assert get_weight_files() == weight_files
    assert Path(output["run"]) == Path(RUNS[name]["directory"])
    assert output["metrics"]["macro_f1"] == pytest.approx(RUNS[name]["metrics"]["macro_f1"])


@pytest.mark.parametrize("command", [load_snapshot("runs")["ablation"]["command"], "run study.toml"])
def test_ablation_and_study_reuse_the_stored_runs(command, run_json_command, optimizer_steps):
    weight_files = get_weight_files()
    run_json_command(command)
    assert optimizer_steps == []
    assert get_weight_files() == weight_files


def test_only_an_added_seed_is_trained(run_json_command, optimizer_steps):
    run_json_command(f"{RUNS['text']['command']} --seeds 1,2")
    epoch_count, batch_count = 6, 14
    assert len(optimizer_steps) == epoch_count * batch_count
