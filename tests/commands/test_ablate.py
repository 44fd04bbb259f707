import pandas as pd
import pytest

from stancelab import InputError, Run, ablate, generate, load, report
from stancelab.commands.ablation_arms import build_control_columns, resolve_factor_column
from stancelab.fusion import fitting
from stancelab.fusion.spec import ModelSpec
from tests import tiny


def test_controls_distinguish_the_verdict_from_the_reasoning(tiny_settings):
    result = ablate(
        tiny.create_table(), "tmpt", controls=True, seeds="1,2", control_seeds=1, settings=tiny_settings | {"epochs": 5}
    )
    assert [(arm.name, arm.seeds) for arm in result.arms] == [
        ("tmpt+rationale", 2),
        ("tmpt", 2),
        ("tmpt+rationale_shuffled", 1),
        ("tmpt+rationale_verdict", 1),
        ("tmpt+rationale_masked", 1),
    ]
    assert [test.is_significant for test in result.tests] == [True, True, False, True]
    assert ["no detectable difference" in finding for finding in result.findings] == [False, False, True, False]
    assert ["one seed" in finding for finding in result.findings] == [False, True, True, True]
    assert result.table["second"].tolist() == [test.second for test in result.tests]


def test_shuffled_rationale_comes_from_another_post_of_the_same_split_and_target():
    table = tiny.create_table(60, targets=["trams", "cars"])
    posts = load(pd.concat([table, table]))
    table = posts.table.assign(shuffled=build_control_columns(posts, "rationale")["shuffled"])
    assert (table["shuffled"] != table["rationale"]).all()
    assert all(set(rows["shuffled"]) == set(rows["rationale"]) for _, rows in table.groupby(["split", "target"]))


@pytest.mark.parametrize(
    ("model", "factor", "expected_names"),
    [
        ("dime", "alignment", ["dime+rationale", "dime+rationale (alignment=false)"]),
        ("jtmo", "caption", ["jtmo+summary+caption", "jtmo+summary"]),
        ("tmpt", "fusion", ["tmpt", "tmpt (fusion=attention)", "tmpt (fusion=gat)"]),
        ("tmpt", "wording=2", ["tmpt", "tmpt (wording=2)"]),
    ],
)
def test_any_setting_or_column_is_a_factor(tiny_settings, model, factor, expected_names):
    result = ablate(tiny.create_table(24), model, factor=factor, seeds=1, settings=tiny_settings | {"epochs": 1})
    assert [arm.name for arm in result.arms] == expected_names


@pytest.mark.parametrize(
    ("options", "title", "expected_headers"),
    [
        ({"use": "other_rationale"}, "other_rationale", [["other_rationale"], []]),
        ({"factor": "Other_Rationale"}, "other_rationale", [["other_rationale"], []]),
        ({"columns": {"rationale": "other_rationale"}}, "other_rationale", [["other_rationale"], []]),
        ({"columns": {"rationale": "dropout"}, "use": "rationale", "factor": "dropout"}, "dropout", [["dropout"], []]),
        ({"use": "other_rationale,rationale"}, "rationale", [["other_rationale", "rationale"], ["other_rationale"]]),
        ({"use": "summary"}, "CoT", [["summary", "rationale"], ["summary"]]),
    ],
)
def test_ablation_removes_the_column_that_its_finding_names(tiny_settings, options, title, expected_headers):
    table = tiny.create_table(24).assign(other_rationale="one. stance: favor", dropout="two. stance: favor")
    result = ablate(table, "text", seeds=1, settings=tiny_settings | {"epochs": 1}, **options)
    assert [[column.header for column in arm.inputs[1:]] for arm in result.arms] == expected_headers
    assert result.findings[0].startswith(f'"with {title}" against "without {title}"')


def test_cot_factor_is_the_column_that_the_rationale_task_wrote(server_options):
    table = tiny.create_table(12)
    for task, column in ("rationale", "view"), ("summary", "gist"):
        table = generate(table, tasks=task, output_column=column, **server_options).table
    assert resolve_factor_column(ModelSpec.create("text", "gist,view", None, "pooled"), load(table), "cot") == "view"


def test_ablation_leads_with_the_mean_over_targets_beside_the_baselines(tiny_settings, run_command):
    tiny.create_table(24, targets=["trams", "cars"]).to_csv("posts.csv", index=False)
    options = [f"--set={name}={value}" for name, value in (tiny_settings | {"epochs": 1}).items()]
    command = ["ablate", "posts.csv", "--model=text", "--seeds=1", *options]
    assert "majority class of each target" in run_command(*command)[1]
    output = run_command(*command, "--json")[1]
    assert [test["average"] for test in output["tests"] + output["target_mean_tests"]] == ["pooled", "target_mean"]
    assert f"averaged over targets ({output['target_mean_tests'][0]['difference']:+.3f}" in output["findings"][0]
    assert len(output["baselines"]) == 2


def test_controls_are_built_from_the_ablated_column(tiny_settings):
    table = tiny.create_table(24).assign(why="one. stance: neutral", why_verdict="two")
    settings = tiny_settings | {"epochs": 1}
    result = ablate(table, "text", factor="why", use="why_verdict", controls=True, seeds=1, settings=settings)
    assert result.tests[1].second == "another post's why"
    rows = Run.open(result.arms[3].run).rows
    assert (set(rows["why_verdict"]), set(rows["why_verdict_control"])) == ({"two"}, {"Stance: neutral"})


@pytest.mark.parametrize(
    ("model", "factor", "cause"),
    [
        ("auto", "images", "every model excluded image"),
        ("auto", "caption", "every model excluded caption"),
        ("text", "tune_image", "probabilities are identical"),
    ],
)
def test_factor_that_changes_no_model_is_not_reported_as_a_null(
    posts_file, tiny_default_encoders, model, factor, cause
):
    table = tiny.create_table(24).assign(image="images/0.png", caption="one")
    result = ablate(table, model, factor=factor, use="none", seeds=1, settings={"tune_text": False, "epochs": 1})
    assert "not tested" in result.findings[0]
    assert cause in result.findings[0]
    assert result.to_dict()["unchanged_arms"] == [f"without {factor}"]
    if model == "text":
        page = report(out="report.html").out.read_text()
        assert cause in page
        assert "Each difference and its interval" not in page


def test_all_arms_and_seeds_share_one_frozen_encoder(tiny_settings, monkeypatch):
    encoder_models, build_model = [], fitting.build_model

    def record_encoder(*arguments):
        model = build_model(*arguments)
        encoder_models.append(model.encoders[0].model)
        return model

    monkeypatch.setattr(fitting, "build_model", record_encoder)
    ablate(tiny.create_table(24), "text", seeds="1,2", settings=tiny_settings | {"epochs": 1, "tune_text": False})
    assert (len(encoder_models), len(set(encoder_models))) == (4, 1)


def test_skipped_rows_are_dropped_from_every_arm(tiny_settings):
    table = tiny.create_table(24)
    table.loc[9, "rationale"] = None
    arms = ablate(table, "text", seeds=1, skip_bad=True, settings=tiny_settings | {"epochs": 1}).arms
    assert [sum(metrics["rows"] for metrics in arm.per_class.values()) for arm in arms] == [5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor": "cott"}, "Did you mean 'cot'"),
        ({"factor": "epochs"}, "epochs=VALUE"),
        ({"factor": "wording=5"}, "already"),
        ({"factor": "fusion", "controls": True}, "requires --factor cot"),
        ({"factor": "text"}, "not an optional input"),
        ({"factor": "label"}, "not an optional input"),
        ({"use": "rationale_a,rationale_b"}, "could mean any of"),
    ],
)
def test_invalid_factor_raises(options, message):
    with pytest.raises(InputError, match=message):
        ablate(tiny.create_table(24), "tmpt", **options)


def test_controls_require_a_parsable_verdict():
    with pytest.raises(InputError, match="No rationale names a label"):
        ablate(tiny.create_table(24, signal_column="text"), "text", controls=True)
