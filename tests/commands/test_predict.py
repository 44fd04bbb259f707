import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import stancelab
from stancelab import LLM, InputError, combine, export_model, generate, predict, score, train, zeroshot
from tests import tiny
from tests.scripted import Server

PRICES = {"price_in": 100, "price_out": 100}


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"epochs": 1}


@pytest.fixture
def rationale_run(settings, server_options):
    Path("p.txt").write_text("Mine: {text}")
    table = tiny.create_table(24).drop(columns="rationale")
    table = generate(table, prompts={"rationale": "p.txt"}, max_tokens=9, **server_options).table
    return train(table, "dime", settings=settings)


def test_missing_column_is_generated_with_the_stored_prompt_if_the_llm_is_named(rationale_run, server_options, server):
    posts = pd.DataFrame({"text": ["a new post"]})
    with pytest.raises(InputError, match="--llm vllm:m"):
        predict(rationale_run, posts)
    result = predict(rationale_run, posts, **server_options)
    assert (server.prompts[24:], server.bodies[-1]["max_tokens"]) == (["Mine: a new post"], 9)
    assert result.table.filter(like="p_").sum(axis=1).item() == pytest.approx(1)


def test_dry_run_estimates_the_generated_columns_and_writes_nothing(rationale_run, server_options, server):
    shutil.rmtree("cache")
    posts = pd.DataFrame({"text": ["one", "two", "three"], "rationale": [None, "Stance: favor", None]})
    paths = set(Path().rglob("*"))
    result = predict(rationale_run, posts, out="out.csv", dry_run=True, **server_options, **PRICES)
    assert (result.estimate.to_generate, result.out, result.labels) == (2, None, {})
    assert result.estimate.cost > 0
    assert (len(server.prompts), set(Path().rglob("*"))) == (24, paths)
    assert predict(rationale_run, posts, **server_options).generated == 2


def test_dry_run_of_a_cascade_counts_the_posts_that_are_then_sent(settings, server_options, server):
    table = tiny.create_table(24)
    run = train(table, "text", settings=settings)
    assert predict(run, table, dry_run=True).estimate.requests == 0
    dry_result = predict(run, table, llm_share=0.25, dry_run=True, **server_options)
    assert (dry_result.sent, dry_result.estimate.to_generate, server.prompts) == (6, 6, [])
    assert predict(run, table, llm_share=0.25, **server_options).generated == 6
    assert predict(run, table, llm_share=0.25, dry_run=True, **server_options).estimate.to_generate == 0


def test_dry_run_reports_a_corrupt_image(posts_file, settings):
    run = train(posts_file, "concat", settings=settings)
    Path("images/3.png").write_text("not an image")
    for dry_run in (True, False):
        with pytest.raises(InputError, match=r"\(id p3\): image"):
            predict(run, posts_file, dry_run=dry_run)
    assert len(predict(run, posts_file, skip_bad=True).skipped) == 1


def test_run_of_version_0_1_0_reproduces_its_probabilities_exports_and_combines(posts_file, settings):
    run = train(posts_file, "concat", settings=settings | {"mixed_precision": False})
    record = json.loads((run.directory / "run.json").read_text()) | {"format": 1}
    (unit,) = record["units"]
    del record["settings"]["mixed_precision"], unit["reads"]
    unit["shape"] = {key: unit["shape"][key] for key in ("labels", "targets", "has_images")}
    (run.directory / "run.json").write_text(json.dumps(record))
    (run.directory / "stancelab.json").unlink()
    run.seen_rows.drop(columns="split").to_parquet(run.directory / "seen.parquet")
    actual = predict(run, posts_file, split="test").table.set_index("id")["p_favor"].to_dict()
    assert actual == pytest.approx(run.predictions.set_index("id")["p_favor"].to_dict(), abs=1e-6)
    export_model(run, "model")
    assert predict("model", posts_file, split="test").table.set_index("id")["p_favor"].to_dict() == actual
    assert combine(run, pd.read_csv(posts_file).assign(said="favor"), verdicts="said").name == "concat & said verdicts"


def test_new_target_needs_a_model_that_serves_it(settings):
    table, posts = tiny.create_table(48, targets=["trams", "cars"]), pd.DataFrame({"text": ["one"], "target": "boats"})
    with pytest.raises(InputError, match="none for boats"):
        predict(train(table, "text", protocol="per-target", settings=settings), posts)
    result = predict(train(table, "text", protocol="unseen-target", settings=settings), posts)
    assert result.table.filter(like="p_").sum(axis=1).item() == pytest.approx(1)


def test_changed_or_missing_frozen_encoder_is_an_error(posts_file, settings):
    shutil.copytree(settings["image_encoder"], "encoder")
    run = train(posts_file, "concat", settings=settings | {"image_encoder": "encoder"})
    Path("encoder/config.json").write_text(Path("encoder/config.json").read_text() + "\n")
    with pytest.raises(InputError, match=r"image_encoder in .* has changed"):
        predict(run, posts_file)
    shutil.rmtree("encoder")
    with pytest.raises(InputError, match="encoder is not a directory"):
        predict(run, posts_file)


def test_zeroshot_run_has_no_model(posts_file, server_options):
    with pytest.raises(InputError, match="holds no trained model"):
        predict(zeroshot(posts_file, **server_options).run, posts_file)


def test_stale_cell_is_regenerated_or_refused_but_never_used(rationale_run, server_options, server):
    table = predict(rationale_run, pd.DataFrame({"text": ["one", "two", "three"]}), **server_options).table
    table = table.assign(text=["edited", "edited too", "three"], rationale=["Stance: favor", "Mine.", "Stance: favor"])
    with pytest.raises(InputError, match="--llm vllm:m"):
        predict(rationale_run, table)
    server.bodies.clear()
    result = predict(rationale_run, table, **server_options)
    assert (server.prompts, result.table["rationale"][1]) == (["Mine: edited"], "Mine.")


def test_stale_cell_is_refused_if_the_run_cannot_generate_it(settings, server_options):
    run = train(tiny.create_table(24), "dime", settings=settings)
    table = generate(tiny.create_table(24).drop(columns="rationale"), **server_options).table
    table.loc[1, "text"] = "edited"
    with pytest.raises(InputError, match=r"\(id p1\): its rationale was generated before the post changed"):
        predict(run, table)


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_column_from_another_source_is_reported_or_regenerated(rationale_run, server_options, caplog, has_sidecar):
    def create_table(**options):
        options = {"prompts": {"rationale": "p.txt"}, "max_tokens": 9} | server_options | options
        table = generate(pd.DataFrame({"text": ["one", "two"], "target": "trams"}), **options).table
        return table if has_sidecar else pd.DataFrame(table.to_dict())

    predict(rationale_run, create_table())
    assert "than the run learned from" not in caplog.text
    predict(rationale_run, create_table(prompts={}))
    assert "2 rationale cell(s) come from another prompt" in caplog.text
    with Server(lambda body: "Stance: against", models={"other": "weights/other"}) as other_server:
        table = create_table(llm="vllm:other", base_url=other_server.url)
    assert set(predict(rationale_run, table).table["rationale"]) == {"Stance: against"}
    assert "come from another LLM than the run learned from: vllm:other" in caplog.text
    assert set(predict(rationale_run, table, **server_options).table["rationale"]) == {"Stance: favor"}


def test_recorded_settings_apply_however_the_llm_is_given(rationale_run, server):
    for index, llm in enumerate([f"vllm:m@{server.url}", LLM(name="vllm:m", base_url=server.url)]):
        predict(rationale_run, pd.DataFrame({"text": [f"new post {index}"]}), llm=llm)
        assert server.bodies[-1]["max_tokens"] == 9


def test_run_trained_without_a_sidecar_knows_its_llm(settings, server_options, caplog):
    generate(tiny.create_table(24).drop(columns="rationale"), out="out.csv", **server_options)
    run, posts = train(pd.read_csv("out.csv"), "dime", settings=settings), pd.DataFrame({"text": ["a new post"]})
    with pytest.raises(InputError, match="came from vllm:m, in a table without its sidecar"):
        predict(run, posts)
    table = predict(run, posts, **server_options).table
    assert "than the run learned from" not in caplog.text
    with pytest.raises(InputError, match="predictions of stancelab:dime"):
        score(table.assign(split="test"), name="itself", prediction="rationale", columns={"label": "prediction"})


def test_study_regenerates_and_combine_refuses_a_stale_cell(settings, server_options, server):
    table = generate(tiny.create_table(24).drop(columns="rationale"), cache="other", **server_options).table
    run = train(table, "text", settings=settings)
    table.loc[table["split"].eq("dev").idxmax(), "text"] = "edited"
    with pytest.raises(InputError, match="its rationale was generated before the post changed"):
        combine(run, table, verdicts="rationale")
    table.to_csv("posts.csv", index=False)
    Path("study.toml").write_text(
        f'[data]\npath = "posts.csv"\n[[generate]]\nllm = "vllm:m@{server.url}"\ntasks = ["rationale"]\n'
        '[[system]]\nmodel = "dime"'
    )
    assert "generate rationale: 1 requests to make" in str(stancelab.run("study.toml", dry_run=True))
