"""Generated cells follow their requests, and people's cells are kept, whatever programs a table passes through."""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp
from zlib import crc32

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stancelab import Annotator, InputError, check, generate, load, score, zeroshot
from stancelab.data.sidecar import get_sidecar_path
from stancelab.data.tables import read_table, write_table
from stancelab.llm.template import Template
from tests.helpers import create_posts
from tests.scripted import Server, create_completion, create_error, get_prompt

OUT = Path("out.csv")
CODEBOOK = {"labels": {"favor": "likes it", "against": "dislikes it", "neutral": "neither"}}


def reply_with_digest(body):
    """Return a reply that depends on the whole request, with a formula's first character and several lines."""
    return f"- {crc32(json.dumps([body['model'], body['messages']]).encode())}  said\nStance: favor"


@pytest.fixture
def server():
    with Server(reply_with_digest, models={"m": "weights/m", "other": "weights/other"}) as scripted_server:
        yield scripted_server


@pytest.fixture
def rerun(server, server_options):
    """Run `generate` on `data` with an empty cache, so that its requests show which cells it selected."""

    def run(data=OUT, **options):
        server.bodies.clear()
        return generate(data, **{"out": OUT, "cache": mkdtemp(dir=".")} | server_options | options)

    return run


def edit_cells(path=OUT, **changes):
    table = read_table(path).reset_index(drop=True)
    for column, cells in changes.items():
        table.loc[list(cells), column] = list(cells.values())
    write_table(table, path)


def pass_through_pandas():
    pd.read_csv(OUT).sort_values("text", ascending=False).to_csv("copy.csv", index=False)
    return "copy.csv"


def pass_through_a_spreadsheet():
    table = pd.read_csv(OUT, dtype=str, keep_default_na=False)
    table.map(lambda cell: cell.replace("  ", " ").replace("\n", "\r\n") + " ").to_excel("copy.xlsx", index=False)
    return "copy.xlsx"


def move_directory():
    Path("moved").mkdir()
    for name in (OUT, get_sidecar_path(OUT), "images"):
        shutil.move(name, "moved")
    return "moved/out.csv"


def concatenate_halves():
    table = pd.read_csv(OUT)
    return pd.concat([table[6:], table[:6]])


@pytest.mark.parametrize(
    "transform",
    [
        lambda: OUT,
        lambda: pd.read_csv(OUT),
        pass_through_pandas,
        pass_through_a_spreadsheet,
        move_directory,
        concatenate_halves,
    ],
)
def test_only_edited_posts_are_requested_and_a_correction_is_kept(posts_file, rerun, server, transform):
    edit_cells(posts_file, text={5: "@bob +1\nsecond line"})
    rerun(posts_file)
    edit_cells(text={0: "first edit", 1: "Post number 1.", 3: "corrected too"}, rationale={2: "Mine.", 3: "Mine too."})
    edit_cells(image={4: "images/5.png"}, label={6: "against"})
    result = rerun(transform(), out="new.csv")
    assert sorted(prompt.split("\n")[0] for prompt in server.prompts) == [
        "Post: Post number 1.",
        "Post: first edit",
        "Post: post number 4.",
    ]
    assert result.kept == 9
    assert {"Mine.", "Mine too."} < set(result.table["rationale"].str.strip())
    provenance = load("new.csv").provenance["rationale"]
    assert (provenance.llm_name, provenance.prompt_name, provenance.other_cell_count) == (
        "vllm:m",
        "rationale.v1.txt",
        2,
    )
    assert rerun("new.csv").generated == 0


@pytest.mark.parametrize(
    ("options", "expected_columns"),
    [
        ({"llm": "vllm:other"}, ["rationale", "summary", "caption"]),
        ({"temperature": 1}, ["rationale", "summary", "caption"]),
        ({"prompts": {"summary": Template("short", "Shorten {text}")}}, ["summary"]),
        ({"codebook": CODEBOOK}, ["rationale"]),
        ({"codebook": {"domain": "transit"}}, ["caption"]),
        ({"concurrency": 2}, []),
    ],
)
def test_changed_request_regenerates_only_its_columns(posts_file, rerun, options, expected_columns):
    tasks = ["rationale", "summary", "caption"]
    write_table(read_table(posts_file).head(3), posts_file)
    rerun(posts_file, tasks=tasks)
    edit_cells(**{name: {0: "Mine."} for name in tasks})
    result = rerun(tasks=tasks, **options)
    assert result.generated == 2 * len(expected_columns)
    expected = rerun(posts_file, tasks=tasks, out=None, **options).table
    assert result.table[tasks][1:].to_dict() == expected[tasks][1:].to_dict()
    assert set(result.table.loc[0, tasks]) == {"Mine."}


def test_other_weights_under_the_same_name_are_another_llm(posts_file, rerun):
    rerun(posts_file)
    with Server(models={"m": "weights/tuned"}) as other_server:
        assert rerun(base_url=other_server.url).generated == 12


def test_current_table_needs_neither_server_nor_cache(posts_file, rerun, server):
    rerun(posts_file)
    server.__exit__()
    assert rerun(attempts=1).kept == 12


def test_less_complete_codebook_is_no_change_but_a_new_label_is(posts_file, rerun):
    rerun(posts_file)
    table = pd.read_csv(OUT)
    assert rerun(table[table["label"] == "favor"], out=None).generated == 0
    assert rerun(table.drop(columns="label"), out=None).generated == 0
    edit_cells(label={0: "mixed"})
    assert rerun().generated == 12
    rerun(posts_file, codebook=CODEBOOK)
    assert rerun(pd.read_csv(OUT)).generated == 0


@pytest.mark.parametrize(("reply", "saved_value"), [("1.50", 1.5), ("007", 7), ("true", True), ("+1", "1,0")])
def test_reformatted_number_is_still_a_generated_cell(rerun, server, reply, saved_value):
    server.script = lambda body: reply
    table = rerun(pd.DataFrame({"text": [reply], "target": "t"}), tasks="summary").table
    table = table.assign(text=saved_value, summary=saved_value)
    assert rerun(table, tasks="summary").generated == 0
    assert rerun(table.assign(text="edited"), tasks="summary").generated == 1


def test_caption_is_removed_with_its_image(posts_file, rerun):
    rerun(posts_file, tasks="caption")
    edit_cells(image={0: "", 1: ""}, caption={1: "Mine."}, text={2: "The caption does not depend on this."})
    result = rerun(tasks="caption")
    assert (result.generated, load(OUT).get_column("caption")[:2].tolist()) == (0, ["", "Mine."])


@pytest.mark.parametrize("replace", [False, True])
def test_failed_row_loses_the_former_text_and_fails_again(posts_file, rerun, server, replace):
    rerun(posts_file)
    server.script = lambda body: create_error(400) if "number 1." in get_prompt(body) else "Stance: against"
    rerun(llm="vllm:other", replace=replace)
    assert load(OUT).get_column("rationale")[:3].tolist() == ["Stance: against", "", "Stance: against"]
    assert (rerun(llm="vllm:other").failed, Path("out.csv.failed.csv").exists()) == (1, True)


def test_replace_overwrites_cells_of_unknown_origin_but_no_correction(posts_file, rerun):
    rerun(posts_file)
    edit_cells(rationale={0: "Corrected.", 1: "Imported."}, rationale_provenance={1: ""})
    cells = rerun(replace=True).table["rationale"]
    assert (cells[0], cells[1][0]) == ("Corrected.", "-")


def test_retry_selects_the_defective_cells_of_the_written_table(posts_file, server_options, server):
    def script(body):
        prompt = str(body["messages"])
        if "number 1." in prompt and body["max_tokens"] == 400:
            return create_completion("It says that", finish_reason="length")
        return "Who knows" if ("number 2." in prompt or "number 3." in prompt) and not is_fixed else "Stance: against"

    is_fixed, server.script = False, script
    generate(posts_file, out=OUT, **server_options)
    edit_cells(rationale={3: "Mine, with no verdict."})
    is_fixed = True
    results = [generate(OUT, out=OUT, retry=retry, **server_options) for retry in ("", "cut-off", "unreadable")]
    assert [result.generated for result in results] == [0, 1, 1]
    assert results[-1].table["rationale"][1:4].tolist() == ["Stance: against"] * 2 + ["Mine, with no verdict."]


def test_column_is_credited_only_to_the_llm_that_wrote_it(posts_file, rerun):
    first, second = (rerun(posts_file, llm=llm).table for llm in ("vllm:m", "vllm:other"))
    mixed = pd.concat([first[:6], second[6:]])
    assert load(mixed).provenance == {}
    assert "mixes 2 LLMs or prompts" in str(check(mixed).warnings)
    assert load(first.assign(rationale=second["text"])).provenance == {}
    assert load(first.drop(columns="rationale_provenance").assign(rationale="Mine.")).provenance == {}
    assert load(first.drop(columns="rationale_provenance")).provenance["rationale"].llm_name == "vllm:m"
    assert load(rerun(first.assign(rationale=["Mine."] * 11 + [None])).table).provenance == {}
    assert rerun(mixed).generated == 6
    assert load(OUT).provenance["rationale"].llm_name == "vllm:m"


def test_provenance_follows_a_renamed_or_mapped_column(posts_file, rerun):
    table = rerun(posts_file).table.rename(columns={"rationale": "first_rationale"})
    rerun(table, llm="vllm:other")
    llm_names = {name: entry.llm_name for name, entry in load(OUT).provenance.items()}
    assert llm_names == {"first_rationale": "vllm:m", "rationale": "vllm:other"}
    assert load(OUT, columns={"rationale": "first_rationale"}).provenance["rationale"].llm_name == "vllm:m"


def test_provenance_survives_a_merge_and_reworded_headers(posts_file, rerun):
    first, second = (rerun(posts_file, llm=llm).table for llm in ("vllm:m", "vllm:other"))
    merged = first.merge(second[["id", "rationale", "rationale_provenance"]], on="id")
    llm_names = {name: entry.llm_name for name, entry in load(merged).provenance.items()}
    assert llm_names == {"rationale_x": "vllm:m", "rationale_y": "vllm:other"}
    reworded = first.rename(columns=lambda header: header.replace("_", " ").title())
    assert rerun(reworded.replace({"post number 1.": "edited"})).generated == 1


def test_column_of_other_data_is_not_overwritten_with_stamps(rerun):
    with pytest.raises(InputError, match="Rename yours"):
        rerun(create_posts(1).assign(rationale_provenance="my notes"))


def test_table_with_a_format_1_sidecar_keeps_its_cells(rerun, caplog):
    create_posts(3).assign(rationale=["old", "old too", ""]).to_csv(OUT, index=False)
    origin = {"llm": {"name": "vllm:m"}, "prompt": {"name": "p", "text": "{text}"}}
    get_sidecar_path(OUT).write_text(json.dumps({"format": 1, "origins": {"rationale": origin}}))
    for options, llm_names in (({"prompts": {"rationale": Template("p", "{text}")}}, ["vllm:m"]), ({}, [])):
        result = rerun(out="new.csv", **options)
        assert (result.generated, result.table["rationale"][:2].tolist()) == (1, ["old", "old too"])
        assert [entry.llm_name for entry in load("new.csv").provenance.values()] == llm_names
        assert ("--replace overwrites them" in caplog.text) == (not llm_names)


@pytest.mark.parametrize("sidecar_format", [1, 2])
def test_sidecar_of_another_table_is_not_applied(rerun, caplog, sidecar_format):
    rerun(create_posts(3).assign(clean=["a", "b", "c"]), columns={"text": "clean"}, codebook=CODEBOOK)
    stored = json.loads(get_sidecar_path(OUT).read_text())
    if sidecar_format == 1:
        get_sidecar_path(OUT).write_text(json.dumps(stored | {"format": 1, "samples": {}}))
    edit_cells(clean={0: "x", 1: "y", 2: "z"})
    assert load(OUT).rows["text"].tolist() == ["x", "y", "z"]
    pd.DataFrame({"text": ["new post"], "clean": ["yes"], "label": ["pro"]}).to_csv(OUT, index=False)
    posts = load(OUT)
    assert (posts.rows["text"].tolist(), posts.codebook.names, posts.provenance) == (["new post"], ["pro"], {})
    assert "belong to another table" in caplog.text


def test_annotator_regenerates_an_edited_post(server_options):
    with Annotator(**server_options) as annotator:
        table = annotator.annotate(create_posts(3))
        updated = annotator.annotate(table.assign(target=["T", "t", "other target"]))
    assert (updated["rationale"] == table["rationale"]).tolist() == [True, True, False]


@pytest.fixture
def predicted_table(server, server_options):
    """Sixty posts without labels, with an LLM's predictions."""
    server.script = lambda body: ("favor", "against")[crc32(get_prompt(body).encode()) % 2]
    zeroshot(create_posts(60).assign(split="test"), codebook=CODEBOOK, out=OUT, **server_options)
    return pd.read_csv(OUT).assign(guess="favor")


def test_zeroshot_records_its_llm_and_prompt(predicted_table, server_options):
    zeroshot(OUT, out=OUT, **server_options | {"llm": "vllm:other"})
    provenance = load(OUT).provenance
    assert (provenance["prediction_1"].llm_name, provenance["prediction"].llm_name) == ("vllm:m", "vllm:other")
    assert provenance["prediction"].prompt_name == "verdict.v1.txt"


def test_predictions_are_not_gold_under_any_name(predicted_table, server_options):
    renamed = predicted_table.rename(columns={"prediction": "label"})
    for table, options in (
        (renamed, {}),
        (renamed.assign(label=["neutral", *renamed["label"][1:]]), {}),
        (predicted_table.assign(label=predicted_table["prediction"]), {}),
        (predicted_table, {"columns": {"label": "prediction"}}),
    ):
        with pytest.raises(InputError, match="predictions of vllm:m, and only a person's label is gold"):
            score(table, name="guess", prediction="guess", **options)
    with pytest.raises(InputError, match="only a person's label is gold"):
        zeroshot(renamed, **server_options)
    assert "only a person's label is gold" in str(check(renamed).warnings)
    assert score(renamed.drop(columns="prediction_provenance"), name="checked", prediction="guess").metrics


def test_labels_that_agree_with_predictions_stay_gold(predicted_table, server_options):
    labelled = predicted_table.assign(label=["neutral"] * 5 + predicted_table["prediction"][5:].tolist())
    assert score(labelled, name="later labels").metrics["accuracy"] == pytest.approx(55 / 60)
    table = create_posts(60).assign(split="test", label=predicted_table["prediction"])
    table = zeroshot(table, codebook=CODEBOOK, all_rows=True, **server_options).table
    assert score(table, name="earlier labels").metrics["accuracy"] == 1
    assert load(table.drop(columns="prediction")).list_generated_label_errors() == []


TASKS = ["rationale", "summary"]
ROW_INDICES = st.integers(0, 20)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["text", "target", "context"]), ROW_INDICES, st.sampled_from(["a", "=b", "c\nd", "12"])),
    st.tuples(st.sampled_from(TASKS), ROW_INDICES, st.sampled_from(["", "Mine."])),
    st.tuples(st.just("llm"), st.sampled_from(["vllm:m", "vllm:other"])),
    st.tuples(st.just("prompts"), st.sampled_from([{}, {"summary": Template("short", "Shorten {text}")}])),
    st.tuples(st.just("codebook"), st.sampled_from([CODEBOOK, {"labels": {"favor": "", "against": ""}}])),
    st.tuples(st.sampled_from(["reverse", "filter", "concatenate", "pandas", "rerun", "rerun"])),
)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(STEPS, min_size=3, max_size=10))
def test_any_sequence_of_edits_and_reruns_ends_in_the_table_of_a_fresh_run(server_options, steps):
    options = server_options | {"tasks": TASKS, "codebook": CODEBOOK}
    table = generate(create_posts(4).assign(context=""), **options).table
    for step in steps:
        match step:
            case (column, index, value):
                table = table.astype({column: object})
                table.loc[index % len(table), column] = value
            case (name, value):
                options[name] = value
            case ("reverse",):
                table = table[::-1]
            case ("filter",):
                table = table[: max(1, len(table) - 1)]
            case ("concatenate",):
                table = pd.concat([table, table[:1], create_posts(1)])
            case ("pandas",):
                write_table(table, OUT)
                table = pd.read_csv(OUT)
            case ("rerun",):
                table = generate(table, **options).table
        table = table.reset_index(drop=True)
    expected = load(generate(table[["text", "target", "context"]], **options).table)
    actual = load(generate(table, **options).table)
    for name in TASKS:
        is_corrected = table[name] == "Mine."
        assert actual.get_column(name).tolist() == expected.get_column(name).mask(is_corrected, "Mine.").tolist()
        assert actual.get_stamps(name).tolist() == expected.get_stamps(name).mask(is_corrected, "").tolist()


@pytest.mark.parametrize("name", ["copy.xlsx", "copy.parquet", "copy.jsonl"])
def test_converting_a_generated_csv_with_pandas_keeps_the_texts(server_options, name):
    texts = ["@bob trams are good", "=trams are bad", "'@quoted", "plain"]
    write_table(pd.DataFrame({"text": texts, "target": "trams"}), Path("posts.jsonl"))
    generate("posts.jsonl", out="out.csv", **server_options)
    table = pd.read_csv("out.csv")
    writers = {".xlsx": table.to_excel, ".parquet": table.to_parquet}
    if writer := writers.get(Path(name).suffix):
        writer(name, index=False)
    else:
        table.to_json(name, orient="records", lines=True)
    result = generate(name, out=f"next-{name}", **server_options)
    assert (result.generated, result.table["text"].tolist()) == (0, texts)
    assert generate(f"next-{name}", **server_options).table["text"].tolist() == texts
