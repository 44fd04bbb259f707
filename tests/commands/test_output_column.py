import pandas as pd

from stancelab import Run, Template, generate, load, predict, train, zeroshot
from stancelab.fusion.derived_inputs import list_verdict_sources
from stancelab.fusion.inputs.tokenization import SequenceBuilder
from tests.scripted import create_completion


def test_one_table_holds_a_task_from_several_llms_and_prompts(posts_file, server):
    server.models = {"a": "weights/a", "b": "weights/b"}
    usage = {"a": (100, 10), "b": (7, 3)}
    server.script = lambda body: create_completion(f"By {body['model']}. Stance: favor", usage=usage[body["model"]])
    steps = [
        {"llm": "vllm:a", "output_column": "First view"},
        {"llm": "vllm:b", "output_column": "second", "prompts": {"rationale": Template("brief", "{text}")}},
    ]
    for kept_count in (0, 12):
        for step in steps:
            assert generate(posts_file, out=posts_file, base_url=server.url, **step).kept == kept_count
    zeroshot(posts_file, "vllm:a", cot=True, out=posts_file, base_url=server.url)  # The same requests as the first.
    posts = load(posts_file)
    assert not posts.has_column("rationale") and posts.get_column("second").iloc[0] == "By b. Stance: favor"
    records = [posts.provenance[name] for name in ("first view", "second")]
    assert [(entry.task_name, entry.llm_name, entry.prompt_name, entry.prompt_tokens) for entry in records] == [
        ("rationale", "vllm:a", "rationale.v1.txt", 1200),
        ("rationale", "vllm:b", "brief", 84),
    ]
    assert list_verdict_sources(posts, ["first view", "second", "id"]) == ["first view", "second"]
    assert load(posts_file, columns={"rationale": "second"}).provenance["rationale"] == records[1]


def test_column_keeps_its_task_through_training_and_prediction(
    posts_file, server_options, server, tiny_settings, monkeypatch
):
    table = pd.read_csv(posts_file)
    table.loc[0, "image"] = None
    server.script = lambda body: "yes" if "structured_outputs" in body else "a " * 300 + "b " * 300
    table = generate(table, tasks="caption", question="Why?", output_column="scene", **server_options).table
    own_task = {"tasks": "angry", "prompts": {"angry": Template("t", "{text}?")}, "answers": {"angry": "yes,no"}}
    table = generate(table, text_only=True, **own_task, **server_options).table
    training_bodies = {str(body) for body in server.bodies}

    kept_words, build_sequences = set(), SequenceBuilder.build_sequences

    def record_words(builder, inputs):
        sequences = build_sequences(builder, inputs)
        kept_ids = {token_id for sequence in sequences for token_id in sequence.ids[-20:]}
        kept_words.update(word for word in "ab" if builder.tokenize(f"{word} {word}")[-1] in kept_ids)
        return sequences

    monkeypatch.setattr(SequenceBuilder, "build_sequences", record_words)
    run = train(table, "text", use="scene,angry", settings=tiny_settings | {"epochs": 1})
    assert kept_words == {"a"}
    assert Run.open(run.directory).system.provenance["scene"].task_name == "caption"

    server.bodies.clear()
    new_posts = table[["text", "image", "target"]][:3]
    predictions = predict(run.directory, new_posts, cache="other", **server_options).table
    assert predictions["scene"].notna().tolist() == [False, True, True] and set(predictions["angry"]) == {"yes"}
    assert len(server.bodies) == 5 and {str(body) for body in server.bodies} <= training_bodies
