from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab import InputError, Run, load, zeroshot

LABELS = ["favor", "against", "neutral"]


def get_examples(preview):
    """Return the text and the answer of each example in a request."""
    turns = preview.request.messages[:-1]
    texts = [turn.content[-1].split("\n")[0].removeprefix("Post: ") for turn in turns[::2]]
    return [(text, turn.content[0]) for text, turn in zip(texts, turns[1::2], strict=True)]


def preview_rows(table, **options):
    """Return the examples of every row, by its index label."""
    previews = zeroshot(table, "vllm:m", show_prompt=True, all_rows=True, limit=len(table), **options).prompts
    return {preview.row: get_examples(preview) for preview in previews}


def create_table(train_count=12):
    texts = [f"train {index}" for index in range(train_count)] + ["dev 0", "test 0", "test 1"]
    splits = ["train"] * train_count + ["dev", "test", "test"]
    return pd.DataFrame({"text": texts, "target": "t", "label": (LABELS * 20)[: len(texts)], "split": splits})


def test_examples_are_balanced_train_posts_with_images_and_precede_every_post(posts_file, server_options, server):
    result = zeroshot(posts_file, num_fewshot=3, split="test", **server_options)
    chats = [body["messages"] for body in server.bodies]
    assert len(chats) == 3 and all(chat[:-1] == chats[0][:-1] for chat in chats)
    assert [turn["role"] for turn in chats[0]] == ["user", "assistant"] * 3 + ["user"]
    assert sorted(turn["content"] for turn in chats[0][1::2]) == sorted(LABELS)
    for question, answer in zip(chats[0][:-1:2], chats[0][1::2], strict=True):
        image, text = question["content"]
        index = int(text["text"].split("\n")[0].removeprefix("Post: post number ").rstrip("."))
        assert image["type"] == "image_url" and index < 6 and answer["content"] == LABELS[index % 3]
    assert result.name == "3-shot vllm:m" and Run.open(result.run).system.settings["fewshot"] == 3
    assert load(result.table).provenance["prediction"].describe() == "vllm:m with the 3-shot prompt verdict.v1.txt"
    assert zeroshot(posts_file, num_fewshot=3, **server_options).generated == 0
    assert zeroshot(posts_file, **server_options).run != result.run


def test_example_is_replaced_for_itself_its_copies_and_its_group():
    table = create_table().assign(group=[f"g{index}" for index in range(15)])
    shared = preview_rows(table, num_fewshot=3)[13]
    index = table.index[table["text"] == shared[1][0]][0]
    related = pd.DataFrame(
        {"text": [f"RT @a: {shared[1][0].upper()}", "a reply"], "group": ["", f"g{index}"]}, [20, 21]
    )
    examples = preview_rows(pd.concat([table, related.assign(target="t")]), num_fewshot=3)
    assert examples[13] == shared
    for row in (index, 20, 21):
        assert examples[row][::2] == shared[::2]
        assert examples[row][1][0] != shared[1][0] and examples[row][1][1] == shared[1][1]


@settings(max_examples=8)
@given(st.integers(1, 9), st.integers(0, 1000))
def test_examples_ignore_row_order_and_held_out_labels(count, seed):
    table = create_table()
    examples = preview_rows(table, num_fewshot=count)
    changed = table.assign(label=table["label"].where(table["split"] == "train", "against"))
    assert preview_rows(changed.sample(frac=1, random_state=seed), num_fewshot=count) == examples
    for row, pairs in examples.items():
        counts = Counter(answer for _, answer in pairs)
        assert len(set(pairs)) == count and max(counts.values()) - min(counts[label] for label in LABELS) <= 1
        assert all(text.startswith("train") and text != table.at[row, "text"] for text, _ in pairs)


def test_post_is_not_its_own_example_even_if_no_other_is_left(caplog):
    examples = preview_rows(create_table(3), num_fewshot=3)
    assert sorted(examples[0]) == [("train 1", "against"), ("train 2", "neutral")]
    assert "3 row(s) get fewer examples" in caplog.text


def test_examples_of_chain_of_thought_request_a_verdict_and_broken_images_are_passed_over(posts_file):
    Path("images/0.png").write_text("not an image")
    (preview,) = zeroshot(posts_file, "vllm:m", num_fewshot=5, cot=True, show_prompt=True).prompts
    assert sorted(text for text, _ in get_examples(preview)) == [f"post number {index}." for index in range(1, 6)]
    assert "Answer with only one of" in preview.request.texts[0] and "Explain" in preview.request.prompt


def test_predictions_that_were_copied_to_the_labels_are_not_examples(server_options):
    predicted = zeroshot(create_table().drop(columns="label"), all_rows=True, **server_options).table
    with pytest.raises(InputError, match="has 0 usable train row"):
        zeroshot(
            predicted.rename(columns={"prediction": "label"}),
            split="train",
            all_rows=True,
            num_fewshot=1,
            **server_options,
        )


@pytest.mark.parametrize(("count", "message"), [(-1, "at least 0"), (7, "has 6 usable train row")])
def test_invalid_example_count_is_an_error(posts_file, server_options, count, message):
    with pytest.raises(InputError, match=message):
        zeroshot(posts_file, num_fewshot=count, **server_options)


def test_default_nli_model_refuses_examples(posts_file):
    with pytest.raises(InputError, match="An NLI model reads no examples"):
        zeroshot(posts_file, num_fewshot=3, show_prompt=True)
