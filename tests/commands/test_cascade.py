import pytest

from stancelab import InputError, generate, load
from stancelab.cache import Cache
from stancelab.commands.cascade import LLMOptions, LLMVoter
from stancelab.runs.systems import ColumnVoterSpec, LLMVoterSpec


@pytest.fixture
def cache():
    with Cache("cache") as opened_cache:
        yield opened_cache


@pytest.fixture
def options(cache, server):
    return LLMOptions(cache, "vllm:m", {}, {"base_url": server.url, "price_in": 0, "price_out": 1e6})


@pytest.mark.parametrize("name", ["vllm:m", "openai:m", "uninstalled:m"])
def test_recorded_llm_outside_this_process_must_be_named_again(cache, name):
    with pytest.raises(InputError, match=f"pass --llm {name}"):
        LLMOptions(cache, None, {}, {}).select_llm("rationale", {"name": name})


def test_only_recorded_settings_that_affect_replies_are_reused(cache, caplog):
    recorded = {"name": "hf:m", "max_tokens": 7, "tiles": True, "ray": "localhost:1"}
    options = LLMOptions(cache, None, {"summary": "hf:other"}, {"max_tokens": 9, "dtype": None})
    assert options.select_llm("rationale", recorded) == ("hf:m", {"max_tokens": 9, "tiles": True})
    assert not caplog.text
    assert options.select_llm("summary", recorded) == ("hf:other", {"max_tokens": 9})
    assert "now gets that of hf:other" in caplog.text


def test_llm_votes_only_on_the_selected_rows(posts_file, options, server):
    posts = load(posts_file)
    voter = LLMVoter(LLMVoterSpec(llm_settings={"name": "vllm:m"}), posts, options)
    rows = voter.select_within_budget(posts.rows.index[::-1], budget=2 * 32)
    assert (rows.tolist(), voter.estimate(rows).estimate.to_generate, server.bodies) == ([11, 10], 2, [])
    votes, _, stats = voter.vote(rows)
    assert (votes.tolist(), stats.generated) == ([[0, 0, 0]] * 10 + [[0, 1, 0]] * 2, 2)


def test_column_votes_generate_only_the_missing_cells(posts_file, options, server_options):
    provenance = load(generate(posts_file, limit=3, cache="other", **server_options).table).provenance
    table = load(posts_file).export().assign(rationale=["Stance: against"] + [None] * 11, rater="neutral")
    voter = LLMVoter(ColumnVoterSpec(columns=["rationale", "rater"], provenance=provenance), load(table), options)
    assert voter.estimate(table.index[:1]).estimate is None
    votes, posts, stats = voter.vote(table.index[:2])
    assert votes[:3].tolist() == [[0.5, 0, 0.5], [0, 0.5, 0.5], [0, 0, 0]]
    assert (posts.get_column("rationale")[:3].tolist(), stats.generated) == (
        ["Stance: against", "Stance: favor", ""],
        1,
    )
