from pathlib import Path

import pytest

from stancelab import InputError, Run, StancelabError, run
from stancelab.commands.study.experiment_file import Experiment
from stancelab.fusion import fitting
from stancelab.fusion.spec import ModelSpec
from tests import tiny
from tests.scripted import create_completion

pytestmark = pytest.mark.usefixtures("skip_study_report")

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.toml"))


@pytest.fixture
def write_experiment(tiny_settings, server):
    """Return a function that writes an experiment file with the given sections. `LLM` stands for the server."""
    Path("study").mkdir()
    tiny.create_table(96, signal_column="text").drop(columns="rationale").to_csv("study/posts.csv", index=False)

    def write_file(sections):
        path = Path("study/experiment.toml")
        path.write_text(
            f"""seeds = [1, 2]
            data.path = "posts.csv"
            set = {{ text_encoder = "{tiny_settings["text_encoder"]}", epochs = 14 }}
            {sections.replace("LLM", f'"vllm:m@{server.url}"')}
            """
        )
        return path

    return write_file


@pytest.fixture
def built_models(monkeypatch):
    """Record the text learning rate, the seed and the resources of each model that is trained or loaded."""
    calls, build_model = [], fitting.build_model

    def record_call(model_name, settings, info, resources, seed=0):
        calls.append((settings.lr_text, seed, resources))
        return build_model(model_name, settings, info, resources, seed)

    monkeypatch.setattr(fitting, "build_model", record_call)
    return calls


GRID_EXPERIMENT = """
[[generate]]
llm = LLM
[[system]]
llm = LLM
[[system]]
model = "text"
use = ["rationale"]
grid.lr_text = [1e-7, 3e-3]
"""


def test_rerun_does_only_the_missing_work(write_experiment, server, built_models):
    path = write_experiment(GRID_EXPERIMENT)
    assert "95 requests to make" in run(path, dry_run=True).plan[1]  # Two of the 96 posts are duplicates.
    assert not server.bodies and not built_models

    result = run(path)
    assert [system.name for system in result.systems] == ["text+rationale", "zero-shot vllm:m"]
    assert [call[:2] for call in built_models] == [(1e-7, 1), (3e-3, 1), (3e-3, 2)]
    assert len({resources for *_, resources in built_models}) == 1
    trained_run = Run.open(result.systems[0].run)
    worse_trial, better_trial = trained_run.system.grid_trials
    assert (worse_trial.settings, better_trial.settings) == ({"lr_text": 1e-7}, {"lr_text": 3e-3})
    assert (worse_trial.is_selected, better_trial.is_selected) == (False, True)
    assert worse_trial.dev_macro_f1 < better_trial.dev_macro_f1 == trained_run.system.units[0].dev_macro_f1

    write_experiment(f'{GRID_EXPERIMENT}[[system]]\nmodel = "text"\nseeds = [7]')
    assert len(run(path).systems) == 3
    assert [call[:2] for call in built_models[3:]] == [(5e-5, 7)]
    assert len(server.bodies) == 95 + 24
    assert len({file.stat().st_ino for file in Path("runs").rglob("weights.safetensors")}) == 3


def test_combined_systems_are_planned_run_and_not_repeated(write_experiment, server, built_models):
    llm_section = '[[system]]\nmodel = "text"\nset.epochs = 2\ncombine.llm = LLM\n'
    path = write_experiment(llm_section)
    assert run(path, dry_run=True).plan[1:] == [
        "text: 2 of 2 trainings to do",
        "combine text & vllm:m (weighted): 47 requests to make",  # Two of the 48 dev and test posts are duplicates.
    ]
    assert not server.bodies and not built_models and not Path("runs").exists()

    script, model_counts_at_request = server.script, set()
    server.script = lambda body: model_counts_at_request.add(len(built_models)) or script(body)
    first_result = run(path)
    assert {system.name for system in first_result.systems} == {"text", "text & vllm:m"}
    assert (len(server.bodies), model_counts_at_request) == (47, {0})
    assert len({resources for *_, resources in built_models}) == 1

    built_models.clear()
    second_result = run(path)
    assert second_result.plan[1:] == [
        "text: 0 of 2 trainings to do",
        "combine text & vllm:m (weighted): 0 requests to make",
    ]
    assert second_result.to_dict()["systems"] == first_result.to_dict()["systems"]
    assert len(server.bodies) == 47 and not built_models

    write_experiment(
        f"""{llm_section}
        [[generate]]
        llm = LLM
        [[system]]
        model = "text"
        set.epochs = 2
        combine = {{ verdicts = ["rationale"], rule = "llm" }}
        """
    )
    third_result = run(path)
    assert third_result.plan[1:] == [
        "generate rationale: 95 requests to make",
        *second_result.plan[1:],
        "combine text & rationale verdicts (llm): 0 requests to make",
    ]
    runs = {system.name: Run.open(system.run) for system in third_result.systems}
    assert runs.keys() == {"text", "text & vllm:m", "text & rationale verdicts (llm)"}
    assert "rationale" in runs["text & rationale verdicts (llm)"].system.voter.provenance
    assert len(server.bodies) == 47 + 95 and not built_models


def test_named_systems_read_columns_of_several_sections_and_only_planned_contrasts_are_tested(write_experiment, server):
    Path("study/brief.txt").write_text("Briefly, the stance of {text} on {target}?")
    sections = """
        contrasts = [["brief", "default"], ["few-shot", "majority class"]]
        generate = [{ llm = LLM }, { llm = LLM, prompts.rationale = "brief.txt", output_column = "brief" }]
        system = [
            { name = "default", model = "text", use = ["rationale"], seeds = [1], set.epochs = 1 },
            { name = "brief", model = "text", use = ["brief"], seeds = [1], set.epochs = 1, train_fraction = 0.5 },
            { name = "few-shot", llm = LLM, num_fewshot = 3 },
        ]"""
    with pytest.raises(InputError, match="Unknown system name 'breif'"):
        run(write_experiment(sections.replace('[["brief"', '[["breif"')))
    with pytest.raises(InputError, match="scored on the same rows"):
        run(write_experiment(sections.replace("train_fraction = 0.5", "cv_folds = 2")))
    assert not server.bodies

    result = run(write_experiment(sections), save_weights=False)
    tests = [(test.first, test.second) for test in result.boards[0].tests]
    assert tests == [("brief", "default"), ("few-shot", "majority class")]
    systems = {summary.name: Run.open(summary.run).system for summary in result.systems}
    assert systems["brief"].provenance["brief"].prompt_text.startswith("Briefly")
    assert (systems["default"].train_row_count, systems["brief"].train_row_count) == (48, 24)
    assert systems["few-shot"].settings["fewshot"] == 3
    assert not list(Path("runs").rglob("weights*"))


def test_cost_limit_binds_all_steps_together_and_across_reruns(write_experiment, server, built_models):
    server.script = lambda body: create_completion("Stance: favor", usage=(10, 5))
    cost_per_request = (10 + 5) / 1e6
    priced_llm = "llm = LLM, llm_settings = { price_in = 1, price_out = 1, max_tokens = 5 }"
    path = write_experiment(
        f"""max_cost = {(limit := 130 * cost_per_request)}
        generate = [{{ {priced_llm} }}]
        system = [{{ {priced_llm} }}, {{ model = "text", set.epochs = 1, combine = {{ {priced_llm} }} }}]"""
    )
    assert "95 requests to make, for at most" in run(path, dry_run=True).plan[1]
    for _ in range(2):
        with pytest.raises(StancelabError, match="cost limit"):
            run(path)
        assert 95 < len(server.bodies) <= limit / cost_per_request and not built_models
        run(path, dry_run=True)
    result = run(path, max_cost=1)
    assert (len(server.bodies), result.failed) == (95 + 47, 0)
    assert result.spending.cost == pytest.approx(len(server.bodies) * cost_per_request)


def test_plan_names_the_paid_llm_that_its_costs_exclude(write_experiment, server):
    sections = f"""system = [
        {{ llm = "openai:m@{server.url}", llm_settings = {{ price_in = 1, price_out = 1 }} }},
        {{ llm = "openai:m@{server.url}", cot = true }},
        {{ llm = LLM }},
    ]"""
    path = write_experiment(sections)
    assert run(path, dry_run=True).plan[-1].startswith("All costs exclude the sections with openai:m that")
    with pytest.raises(InputError, match="prices of openai:m") as error:
        run(path, max_cost=1, dry_run=True)
    assert "llm_settings" in error.value.__notes__[0]


def test_log_has_the_system_name_in_trials_and_in_the_final_training(write_experiment, caplog):
    caplog.set_level("INFO", "stancelab")
    run(write_experiment('system = [{ name = "mine", model = "text", set.epochs = 1, grid.lr_text = [1e-4, 1e-3] }]'))
    titles = [message.partition(", epoch")[0] for message in caplog.messages if ", epoch" in message]
    assert titles == ["mine, seed 1", "mine, seed 1", "mine, seed 2"]
    assert "mine: selected" in caplog.text


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('model = "tmpt"\nset.wording = 9', "wording"),
        ('model = "dime"\nuse = ["nothing"]', "lacks"),
        ('model = "text"\ncot = true', "either"),
        ('model = "text"\nprotocol = "unseen-target"', "other targets"),
        ('model = "text"\ngrid.epochs = []', "grid.epochs needs"),
        ('llm = "gpt"', "ENGINE:MODEL"),
        ('llm = LLM\ncombine.verdicts = ["rationale"]', "either"),
        ('model = "text"\ncombine.rule = "llm"', "either"),
        ('model = "text"\ncombine = { llm = LLM, verdicts = ["rationale"] }', "either"),
        ('model = "text"\ncombine.llm = "gpt"', "ENGINE:MODEL"),
        ('model = "text"\ncombine.verdict = ["rationale"]', r"combine\.verdict.*verdicts"),
        ('model = "text"\ncombine.verdicts = ["nothing"]', "Unknown column 'nothing'"),
        ('model = "text"\ncombine.verdicts = ["label"]', "gold label"),
        ('model = "text"\ncombine = { llm = LLM, rule = "best" }', "Unknown rule"),
        ('model = "text"\ncombine = { llm = LLM, prompt = "missing.txt" }', "study/missing.txt"),
        ('model = "text"\nprotocol = "unseen-target"\ncombine.llm = LLM', "confident"),
        ('model = "text"\n[[generate]]\nllm = LLM', "rationale must be in only one"),
        ('model = "text"\ncv_folds = 2\ncombine.llm = LLM', "confident"),
        ('model = "text"\nnum_fewshot = 2', "either"),
        ('model = "text"\ntrain_fraction = 50', "train_fraction"),
        ('model = "text"\nname = "a"\n[[system]]\nllm = LLM\nname = "a"', "Two systems have the name 'a'"),
    ],
)
def test_invalid_section_raises_before_any_work(write_experiment, server, section, message):
    with pytest.raises(InputError, match=message):
        run(write_experiment(f"{GRID_EXPERIMENT}[[system]]\n{section}"))
    assert not server.bodies and not Path("runs").exists()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples_define_distinct_valid_systems(path):
    experiment = Experiment.read(path)
    specs = [
        repr(ModelSpec.create(section.model, section.use, settings, section.protocol or experiment.protocol))
        for section in experiment.system
        if section.model
        for settings in section.expand_grid(experiment.set)
    ]
    assert len(set(specs)) == len(specs) > 5


def test_unknown_key_error_lists_the_keys_of_its_section():
    Path("experiment.toml").write_text('data.path = "posts.csv"\n[[system]]\nmodel = "text"\nepochs = 2')
    with pytest.raises(InputError, match=r"system\.0\.epochs.*grid"):
        Experiment.read(Path("experiment.toml"))
