from pathlib import Path

import pandas as pd
import pytest

from stancelab import Codebook, InputError, Run, Template, compare, generate, load, zeroshot
from stancelab.data.authorship import find_stale_cells
from stancelab.utils.files import compute_digest
from tests.scripted import get_prompt

DEFINITIONS = {"favor": "for it", "against": "against it", "neutral": "neither"}


def edit_table(path, **columns):
    pd.read_csv(path).assign(**columns).to_csv(path, index=False)


def show_verdict_prompt(data, text, **options):
    (preview,) = zeroshot(data, "vllm:m", prompt=Template("t", text), show_prompt=True, **options).prompts
    return preview.request.prompt


# Codebook examples


def test_codebook_examples_are_listed_except_for_their_own_post(posts_file, server_options, server):
    labels = DEFINITIONS | {"favor": {"definition": "for it", "examples": ["Trams\nrule!", "POST number 9."]}}
    server.script = lambda body: "favor" if "Your reply" in get_prompt(body) else "Hard to tell."
    zeroshot(posts_file, codebook={"labels": labels}, **server_options)
    assert len(server.prompts) == 6
    for prompt in server.prompts:
        assert "- favor: for it\n  Example: Trams rule!\n" in prompt
        assert ("Example: POST number 9." in prompt) != prompt.startswith("Post: post number 9.")


def test_only_an_edited_example_regenerates_cells(posts_file, server_options):
    generate(posts_file, out="out.csv", codebook={"labels": DEFINITIONS}, **server_options)
    for fields, kept_count in (({"hypothesis": "I like {target}."}, 12), ({"examples": ["Yes!"]}, 0)):
        labels = DEFINITIONS | {"favor": {"definition": "for it", **fields}}
        assert generate("out.csv", codebook={"labels": labels}, **server_options).kept == kept_count


def test_codebook_without_the_optional_fields_keeps_its_digest():
    expected = {"labels": {"a": {"definition": "b", "spellings": []}}, "domain": "", "inferred": False}
    assert compute_digest(Codebook(labels={"a": "b"}).model_dump()) == compute_digest(expected)


@pytest.mark.parametrize("fields", [{"hypothesis": "I like {topic}."}, {"examples": [" "]}, {"examples": "one"}])
def test_invalid_example_or_hypothesis_is_an_error(posts_file, fields):
    with pytest.raises(InputError, match=f"labels.favor.{next(iter(fields))}"):
        load(posts_file, codebook={"labels": DEFINITIONS | {"favor": fields}})


# Columns in templates


def test_template_reads_columns_by_their_header_in_any_case(posts_file):
    edit_table(posts_file, **{"Post date": "2026-03-01", "source": "{text}", "likes": 3, "note": None})
    prompt = show_verdict_prompt(posts_file, "{post_date} {Source} {likes} {id}\nNote: {note}\n{source}")
    assert prompt == "2026-03-01 {text} 3 p9\npost number 9."


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("platfrom", r"The prompt t: posts.csv has no column for \{platfrom\}.*Did you mean 'platform'"),
        ("Label", "No prompt includes a label"),
        ("stance", "No prompt includes a label"),
        ("split", "No prompt includes a label"),
        ("copy", "copy of the gold label"),
        ("code", "copy of the gold label"),
        ("second_rater", "rater's labels"),
        ("note_by_a", "rater's labels or notes"),
        ("image", "always precedes the text"),
    ],
)
@pytest.mark.parametrize("split", ["train", "test"])
def test_template_cannot_reveal_the_label(posts_file, server_options, server, field, message, split):
    table = pd.read_csv(posts_file).rename(columns={"label": "Stance"})
    table.assign(
        platform="web",
        copy=table["Stance"].str.upper(),
        code=[7, 8, 9] * 4,
        second_rater=[None] * 9 + ["against", "against", "favor"],
        note_by_a="sarcastic",
        split=split,
    ).to_csv(posts_file, index=False)
    with pytest.raises(InputError, match=message):
        prompts = {"rationale": Template("t", f"{{text}} {{{field}}}")}
        generate(posts_file, prompts=prompts, columns={"label": "Stance"}, limit=1, **server_options)
    assert not server.bodies


def test_numeric_column_is_a_rating_only_if_it_agrees_with_the_labels():
    labels = [0, 1, 2] * 8
    table = pd.DataFrame({"text": [f"post {index}" for index in range(24)], "target": "t", "label": labels})
    table = table.assign(split="test", verified=[0, 1] * 12, coder=[*labels[:18], *[1] * 6])
    assert show_verdict_prompt(table, "{text} {verified}", codebook="tweet-stance") == "post 0 0"
    with pytest.raises(InputError, match="rater's labels"):
        show_verdict_prompt(table, "{text} {coder}", codebook="tweet-stance")


def test_editing_a_used_column_regenerates_only_that_cell(posts_file, server_options, server):
    edit_table(posts_file, platform="web", unused="a")
    options = server_options | {"prompts": {"rationale": Template("t", "{text} on {platform}")}, "out": "out.csv"}
    generate(posts_file, **options)
    edit_table("out.csv", platform=["app"] + ["web"] * 11, unused="b")
    pd.read_csv("out.csv").iloc[::-1].to_csv("moved.csv", index=False)  # It has no sidecar.
    assert find_stale_cells(load("moved.csv"), "rationale").tolist() == [False] * 11 + [True]
    result = generate("moved.csv", **options)
    assert (result.generated, result.kept, server.prompts[-1]) == (1, 11, "post number 0. on app")

    without_column = result.table.drop(columns="platform")
    without_column.loc[0, "text"] = "edited"
    assert find_stale_cells(load(without_column), "rationale").tolist() == [True] + [False] * 11


def test_prompt_reads_a_column_that_an_earlier_command_generated(posts_file, server_options, server):
    server.script = lambda body: "NO TRAMS" if "Transcribe" in get_prompt(body) else "Stance: favor"
    prompts = {"rationale": Template("t", "{text} Words: {ocr}")}
    with pytest.raises(InputError, match="Generate that column first"):
        generate(posts_file, tasks="ocr,rationale", prompts=prompts, **server_options)
    table = generate(posts_file, tasks="ocr", **server_options).table
    generate(table, prompts=prompts, **server_options)
    assert len(server.bodies) == 24 and all(prompt.endswith("Words: NO TRAMS") for prompt in server.prompts[12:])


# Showing prompts


def test_show_prompt_prints_what_is_sent_and_needs_no_llm_or_cache(posts_file, server_options, server, run_command):
    status, output, _ = run_command("generate", posts_file, "--tasks", "summary,caption", "--show-prompt")
    assert status == 0 and not Path("cache").exists()
    generate(pd.read_csv(posts_file)[:1], tasks="summary,caption", **server_options)
    assert len(server.prompts) == 2 and all(prompt in output for prompt in server.prompts)
    assert output.count(f"[image: {Path('images/0.png').resolve()}]") == 1


def test_show_prompt_of_zeroshot_loads_no_model_and_saves_nothing(posts_file, run_command):
    status, output, _ = run_command("zeroshot", posts_file, "--llm", "hf:absent/model", "--show-prompt", "--json")
    (preview,) = output["prompts"]
    assert status == 0 and preview["messages"][0]["content"][1]["text"].startswith("Post: post number 9.")
    assert sorted(path.name for path in Path().iterdir()) == ["images", "posts.csv"]


# Scoring a wording


def test_wordings_on_dev_send_only_dev_rows_and_are_ranked_apart_from_test(posts_file, server_options, server):
    for name in ("short", "long"):
        zeroshot(posts_file, eval_split="dev", name=name, prompt=Template(name, f"{{text}} {name}"), **server_options)
    assert sorted({prompt.split()[2] for prompt in server.prompts}) == ["6.", "7.", "8."]
    zeroshot(posts_file, **server_options)
    boards = {board.runs[0].record.data.split: {run.name for run in board.runs} for board in compare().boards}
    assert boards == {"dev": {"short", "long"}, "test": {"zero-shot vllm:m"}}


def test_labelled_split_omits_only_a_test_split_that_the_table_declares(posts_file, server_options):
    table = pd.read_csv(posts_file)
    for data, row_count in ((table, 9), (table.drop(columns="split"), 12)):
        result = zeroshot(data, eval_split="labelled", **server_options)
        assert len(result.table) == Run.open(result.run).record.data.test_row_count == row_count
    with pytest.raises(InputError, match="Did you mean 'labelled'"):
        zeroshot(table, eval_split="labeled", **server_options)


# The user's own tasks


def test_own_task_stores_only_its_allowed_answers(posts_file, server, run_command):
    replies = {"0.": "Anger.", "1.": "Mixed feelings.", "2.": "I cannot help with that.", "3.": "B"}
    server.script = lambda body: (
        "joy" if "Your reply" in get_prompt(body) else replies.get(get_prompt(body).split()[2], "fear")
    )
    Path("emotion.txt").write_text("{text}\nWhich emotion is that?")
    options = "--tasks", "emotion", "--prompt", "emotion=emotion.txt", "--llm", f"vllm:m@{server.url}", "--json"
    answers = "--answers", "emotion=anger,anxiety,fear,joy"
    _, result, _ = run_command("generate", posts_file, *options, *answers, "--out", "out.csv")
    assert pd.read_csv("out.csv")["emotion"].fillna("").tolist() == ["anger", "joy", "", "joy"] + ["fear"] * 8
    assert (result["unreadable"], result["follow_ups"]) == (1, 2)
    for body in server.bodies:
        assert body["structured_outputs"] == {"choice": ["anger", "anxiety", "fear", "joy"]}
        assert get_prompt(body).endswith("Answer with only one of: anger, anxiety, fear, joy.")
    assert run_command("generate", "out.csv", *options, *answers, "--out", "out.csv")[1]["kept"] == 11
    assert run_command("generate", "out.csv", *options, "--out", "out.csv")[1]["kept"] == 0


def test_own_task_without_text_fields_skips_posts_without_an_image(posts_file, server_options):
    edit_table(posts_file, image=["images/0.png"] + [None] * 11)
    result = generate(posts_file, tasks="people", prompts={"people": Template("t", "Who is shown?")}, **server_options)
    assert result.table["people"].notna().tolist() == [True] + [False] * 11


def test_question_steers_the_caption_and_is_recorded(posts_file, server_options, server):
    table = generate(posts_file, tasks="caption", question="Is it pro-{target}?", **server_options).table
    assert all(prompt.startswith("Question: Is it pro-trams?\n") for prompt in server.prompts)
    assert "Is it pro-{target}?" in load(table).provenance["caption"].prompt_text
    assert generate(table, tasks="caption", question="Is it pro-{target}?", **server_options).kept == 12
    assert generate(table, tasks="caption", question="Who is shown?", **server_options).generated == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": "emotion"}, "To define it, pass --prompt emotion=FILE"),
        ({"tasks": "label", "prompts": {"label": Template("t", "{text}")}}, "cannot write the column 'label'"),
        ({"answers": {"rationale": "a,b"}}, "answers with the codebook's labels"),
        ({"answers": {"mood": "a,b"}}, "not in --tasks"),
        ({"tasks": "summary", "answers": {"summary": "yes,YES"}}, "two or more distinct answers"),
        ({"tasks": "summary", "prompts": {"summary": Template("t", "{text} {answers}")}}, "Pass --answers"),
        ({"question": "Why?"}, "--question needs the task caption"),
        ({"tasks": "ocr", "text_only": True}, "reads only the image"),
        ({"tasks": "summary,caption", "output_column": "a"}, "takes one task"),
        ({"output_column": "Text"}, "cannot write the column 'text'"),
        ({"output_column": "caption"}, "belongs to the task of that name"),
    ],
)
def test_invalid_task_options_are_errors(posts_file, server_options, options, message):
    with pytest.raises(InputError, match=message):
        generate(posts_file, **options, **server_options)
