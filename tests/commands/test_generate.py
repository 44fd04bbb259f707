import asyncio
import shutil
from pathlib import Path

import pandas as pd
import pytest

from stancelab import InputError, generate, load
from stancelab.data import images
from stancelab.data.tables import read_table, write_table
from tests.scripted import Server, create_completion, get_prompt

TASK_NAMES = "rationale,summary,caption"


def test_only_new_content_is_requested(posts_file, server_options, server):
    def count_requests(table):
        server.bodies.clear()
        write_table(table, posts_file)
        assert generate(posts_file, tasks=TASK_NAMES, **server_options).generated == len(server.bodies)
        return len(server.bodies)

    table = read_table(posts_file)
    assert count_requests(table) == 36
    assert count_requests(table) == count_requests(table[::-1]) == count_requests(pd.concat([table, table])) == 0
    assert count_requests(table.assign(label=table["label"].tolist()[::-1])) == 0
    shutil.move("images", "moved")
    table = table.assign(image=table["image"].str.replace("images", "moved"))
    assert count_requests(table) == 0
    assert count_requests(table.replace({"text": {"post number 3.": "edited"}})) == 2
    shutil.copy("moved/1.png", "moved/0.png")
    assert count_requests(table) == 1  # The new pair needs a rationale, and that image's caption is cached.


def test_cache_key_depends_on_weights_and_decoding_but_not_on_the_port(posts_file, server_options):
    generate(posts_file, **server_options)
    with Server() as replica, Server(models={"m": "other/weights"}) as other_server:
        assert generate(posts_file, "vllm:m", base_url=replica.url, concurrency=2).generated == 0
        assert generate(posts_file, "vllm:m", base_url=other_server.url).generated == 12
        for settings in ({"max_tokens": 7}, {"image_size": 64}, {"temperature": 1}):
            assert generate(posts_file, "vllm:m", base_url=replica.url, **settings).generated == 12


def test_identical_requests_are_sent_once_and_rows_keep_their_order(server_options, server):
    async def script(body):
        await asyncio.sleep(0.05 if "first" in get_prompt(body) else 0)
        return get_prompt(body).split("\n")[0]

    server.script = script
    result = generate(pd.DataFrame({"text": ["first", "second", "first"]}), target="t", **server_options)
    assert result.table["rationale"].tolist() == ["Post: first", "Post: second", "Post: first"]
    assert len(server.bodies) == 2


def test_image_comes_first_and_its_requests_are_adjacent(posts_file, server_options, server):
    generate(posts_file, tasks="rationale,caption", concurrency=1, **server_options)
    image_urls = [body["messages"][0]["content"][0]["image_url"]["url"] for body in server.bodies]
    assert image_urls[::2] == image_urls[1::2]
    assert len(set(image_urls)) == 12


def test_prompts_include_definitions_context_and_domain(posts_file, server_options, server):
    Path("codebook.toml").write_text(
        'domain = "transit"\n[labels]\nfavor = "likes it"\nagainst = "hates it"\nneutral = "shrugs"'
    )
    table = read_table(posts_file).head(1).assign(context="The Title")
    generate(table, tasks=TASK_NAMES, codebook="codebook.toml", concurrency=1, **server_options)
    rationale, caption, summary = server.prompts
    assert all(part in rationale for part in ("- favor: likes it", "The Title", "post number 0.", "trams"))
    assert "transit" in caption and "post number" not in caption
    assert "The Title" in summary and "post number" not in summary


def test_filled_cells_are_kept_unless_replace_is_set(server_options):
    table = pd.DataFrame({"text": ["a", "b"], "target": "t", "Rationale": ["manual", None]})
    result = generate(table, **server_options)
    assert (result.table["Rationale"].tolist(), result.kept) == (["manual", "Stance: favor"], 1)
    assert generate(table, replace=True, **server_options).table["Rationale"].tolist() == ["Stance: favor"] * 2
    assert table["Rationale"].isna().tolist() == [False, True]


def test_each_task_can_have_its_own_llm_and_prompt(posts_file, server_options, server):
    Path("prompt.txt").write_text("Shorten: {text}")
    with Server(lambda body: "<think>hm</think> Short.") as summary_server:
        overrides = {"task_llms": {"summary": f"vllm:m@{summary_server.url}"}, "prompts": {"summary": "prompt.txt"}}
        result = generate(posts_file, tasks="rationale,summary", out="out.csv", **overrides, **server_options)
    assert len(server.bodies) == 12 and summary_server.prompts[0].startswith("Shorten: ")
    assert set(result.table["summary"]) == {"Short."}
    assert load("out.csv").provenance["summary"].prompt_text == "Shorten: {text}"


def test_broken_image_stops_the_job_before_any_request(posts_file, server_options, server):
    Path("images/4.png").write_text("not an image")
    with pytest.raises(InputError, match=r"row 6 \(id p4\): image"):
        generate(posts_file, **server_options)
    assert not server.bodies
    result = generate(posts_file, skip_bad=True, **server_options)
    assert (len(result.table), len(result.skipped), result.generated) == (11, 1, 11)


def test_cached_reply_needs_no_image_decoding(posts_file, server_options, monkeypatch):
    generate(posts_file, **server_options)
    monkeypatch.delattr(images.Image, "open")
    assert generate(posts_file, **server_options).cached == 12


def test_overwriting_the_input_cannot_drop_rows(posts_file, server_options):
    with pytest.raises(InputError, match="would lose"):
        generate(posts_file, out=posts_file, limit=3, **server_options)
    generate(posts_file, out=posts_file, **server_options)
    assert len(load(posts_file).get_column("rationale")) == 12


def test_truncated_and_unparsable_replies_are_counted_and_retried_separately(posts_file, server_options, server):
    def script(body):
        if "number 1." in get_prompt(body) and body["max_tokens"] == 400:
            return create_completion("Stance: favor, as", finish_reason="length")
        return "Who knows" if "number 2." in get_prompt(body) and not body["temperature"] else "Stance: against"

    server.script = script
    results = [generate(posts_file, retry=retry, **server_options) for retry in ("", "", "cut-off", "unreadable", "")]
    counts = [(result.generated, result.cut_off, result.unreadable) for result in results]
    assert counts == [(13, 1, 1), (0, 1, 1), (1, 0, 1), (1, 0, 0), (0, 0, 0)]


def test_dry_run_estimates_without_requests(posts_file, server_options, server):
    generate(posts_file, limit=5, **server_options)
    result = generate(posts_file, dry_run=True, out="out.csv", price_in=1e6, price_out=2e6, **server_options)
    estimate = result.estimate
    assert (estimate.requests, result.cached, estimate.to_generate) == (12, 5, 7)
    assert estimate.tokens.completion_tokens == 7 * (400 + 32), "Each reply may need a follow-up."
    assert estimate.cost == estimate.tokens.prompt_tokens + 2 * estimate.tokens.completion_tokens
    assert len(server.bodies) == 5 and not Path("out.csv").exists()


def test_max_cost_holds_even_if_the_estimate_was_low(posts_file, server_options, server):
    server.script = lambda body: create_completion(usage=(2000, 0))
    result = generate(posts_file, price_in=1000, price_out=0, max_cost=9, out="out.csv", **server_options)
    assert (result.generated, result.failed, result.cost) == (4, 8, 8)
    assert read_table(Path("out.csv"))["rationale"].map(bool).sum() == 4
    assert generate(posts_file, **server_options).generated == 8


def test_generate_works_inside_a_running_event_loop(posts_file, server_options):
    async def run_notebook_cell():
        return generate(posts_file, **server_options).generated

    assert asyncio.run(run_notebook_cell()) == 12


def test_new_column_never_overwrites_one_with_another_role(posts_file, server_options):
    table = read_table(posts_file).drop(columns="target").rename(columns={"text": "caption", "label": "target"})
    data_options = {"columns": {"text": "caption", "label": "target"}, "target": "trams"}
    generate(table, tasks="caption", replace=True, out="out.csv", **data_options, **server_options)
    assert read_table(Path("out.csv"), {"id"})[list(table)].equals(table)
    posts = load("out.csv")
    first_row = [posts.get_column(name)[0] for name in ("text", "caption", "target")]
    assert first_row == ["post number 0.", "Stance: favor", "trams"]
