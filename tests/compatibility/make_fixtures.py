"""Record the behaviour of the released version, commit 4a89c12, in format_1/.

The output is committed, and must never be regenerated with a later version. This script uses the internal names of
4a89c12, so it must not follow renames. To run it, from the repository root:

    git worktree add ../released 4a89c12
    python3.14 -m venv ../released/.venv
    ../released/.venv/bin/pip install ../released
    PYTHONPATH=../released ../released/.venv/bin/python tests/compatibility/make_fixtures.py

It downloads SmolLM2-135M-Instruct and SmolVLM-256M-Instruct, and writes:

    workspace.tar.xz      tables, images, encoders, a cache and its export, runs, and the expected output tables
    runs.json             for each run: the command that created it, its directory, its metrics and a `predict` command
    cached_commands.json  LLM commands whose replies are all in the cache
    json_keys.json        commands, with their exit status and the nested keys of their `--json` output
    run_record_keys.json  the nested keys of run.json, for each kind of run
    python_api.json       documented functions, with their parameters and the attributes of their results

Each tiny encoder is stored in a directory named after the hub ID that its short name resolves to. A directory takes
precedence over a hub ID, so with the workspace as the working directory `text_encoder=bert` loads the tiny BERT, and
run directory names do not depend on any absolute path. The absolute paths that remain (image paths in rows.parquet,
and the encoders of the run `encoder_directories`) start with `{root}`. In commands, `{url}` is the server's address.

DiME has 24 MB of weights whatever its settings. Its large matrices are quantized to three values before `predict` is
recorded, so that they compress. Its `predict` output therefore differs from the test predictions inside the run.
"""

import contextlib
import hashlib
import inspect
import io
import json
import math
import operator
import random
import shlex
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from key_structure import get_key_structure
from PIL import Image
from safetensors.numpy import load_file, save_file

import stancelab
from stancelab.cache.weights import hub_revision
from stancelab.cli import main
from stancelab.fusion.settings import ENCODERS
from stancelab.runs import demonstration
from tests import scripted, tiny

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "format_1"
LABELS, TARGETS = tiny.LABELS, ["trams", "cars"]
LABEL_WORDS = dict(zip(LABELS, ["yes", "no", "maybe"], strict=True))
LARGE_IMAGE_SIZES = {1: (1600, 1200), 20: (2400, 2200), 217: (1100, 1500), 221: (2600, 2100), 225: (1300, 900)}
ENCODER_KINDS = {"deberta-large": "deberta", "sentence-t5": "t5"} | {
    name: name for name in ("bert", "vit", "siglip", "clip", "vilt", "blip")
}
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"]
VLLM, OPENAI = "--llm vllm:m --base-url {url}", "--llm openai:m --base-url {url}"
SMOL_LM, SMOL_VLM = (f"--llm hf:{model} --max-tokens 8" for model in HUB_MODELS)

CACHED_COMMANDS = {
    "vllm_generate": f"generate posts.csv {VLLM} --tasks rationale,summary,caption",
    "vllm_custom_prompt": f"generate new.csv {VLLM} --prompt rationale=prompt.txt --image-size 512 --max-tokens 64",
    "vllm_zeroshot": f"zeroshot new.csv {VLLM}",
    "vllm_zeroshot_samples": f"zeroshot new.csv {VLLM} --cot --samples 3",
    "openai_generate": f"generate new.csv {OPENAI} --tasks rationale,summary,caption,verdict",
    "openai_zeroshot_text_only": f"zeroshot new.csv {OPENAI} --text-only --llm-set reasoning_effort=low",
    "hf_text_generate": f"generate few.csv {SMOL_LM} --tasks summary",
    "hf_text_zeroshot": f"zeroshot few.csv {SMOL_LM} --text-only",
    "hf_image_generate": f"generate few.csv {SMOL_VLM} --tasks rationale,caption",
    "hf_image_zeroshot": f"zeroshot few.csv {SMOL_VLM}",
}

SCHEDULE = "--set epochs=6 --set lr_text=3e-3 --set lr_head=5e-3"
FLOAT32 = f"{SCHEDULE} --set mixed_precision=false"
TMPT = f"--model tmpt {FLOAT32} --set hidden=16"
TRAINING_OPTIONS = {
    "auto": f"{FLOAT32} --set text_encoder=deberta-large",
    "tmpt_rationale": f"{TMPT} --use rationale",
    "tmpt_deep_prompts": f"{TMPT} --set soft_prompt=true --set visual_depth=deep",
    "tmpt_attention": f"{TMPT} --set fusion=attention",
    "tmpt_gat": f"{TMPT} --set fusion=gat",
    "dime": "--model dime --set epochs=4 --set lr_text=3e-3 --set mixed_precision=false",
    "jtmo": f"--model jtmo {FLOAT32}",
    "text": f"--model text {FLOAT32}",
    "image": f"--model image {FLOAT32} --set tune_image=true --set lr_image=1e-3",
    "concat": f"--model concat {FLOAT32}",
    "clip": f"--model clip {FLOAT32}",
    "vilt": f"--model vilt {FLOAT32}",
    "blip": f"--model blip {FLOAT32}",
    "two_seeds": f"--model concat {FLOAT32} --use summary --seeds 1,2",
    "per_target": f"--model concat {FLOAT32} --protocol per-target",
    "mixed_precision": f"--model concat {SCHEDULE} --use caption",
    "encoder_directories": (
        f"--model concat {FLOAT32} --use context "
        f"--set text_encoder=./{ENCODERS['bert']} --set image_encoder=./{ENCODERS['vit']}"
    ),
}
ABLATION = f"ablate generated.csv {TMPT} --factor cot --controls --seeds 1"
STUDY = """seeds = [1]
data.path = "generated.csv"
set = { epochs = 6, lr_text = 3e-3, lr_head = 5e-3, mixed_precision = false }

[[system]]
model = "text"

[[system]]
model = "concat"
"""


def write_tables():
    """Write the input tables, and return each text's label. Texts and images each predict the label, with errors."""
    rng, pixel_rng, rows = random.Random(0), np.random.default_rng(0), []
    Path("images").mkdir()
    for index in range(240):
        label = LABELS[index % 3]
        text_label, image_label = (label if rng.random() < 0.7 else rng.choice(LABELS) for _ in range(2))
        pixels = pixel_rng.integers(0, 128, (3, 4, 3)) + 127 * np.eye(3)[LABELS.index(image_label)]
        image = Image.fromarray(pixels.astype(np.uint8))
        if index in LARGE_IMAGE_SIZES:
            path = f"images/large-{index}.jpg"
            image.resize(LARGE_IMAGE_SIZES[index], Image.Resampling.BICUBIC).save(path, quality=60, optimize=True)
        elif index % 19 == 10:
            path = ""
        else:
            path = f"images/{index}.{'jpg' if index % 16 == 2 else 'png'}"
            image.resize((48, 36), Image.Resampling.NEAREST).save(path)
        rows.append(
            {
                "id": f"p{index}",
                "text": " ".join([*[LABEL_WORDS[text_label]] * 2, *rng.choices(tiny.FILLER, k=rng.randint(2, 5))])
                + f" {index}.",
                "image": path,
                "target": TARGETS[index // 3 % 2],
                "context": " ".join(rng.choices(tiny.FILLER, k=3)) if index % 5 == 0 else "",
                "label": label,
                "split": ("train", "train", "dev", "test")[index // 6 % 4],
            }
        )
    table = pd.DataFrame(rows)
    table[:216].to_csv("posts.csv", index=False)
    unlabelled = table[216:].drop(columns=["label", "split"])
    unlabelled.to_csv("unlabelled.csv", index=False)
    table[216:].assign(split="test").to_csv("new.csv", index=False)
    table[216:220].assign(split="test").to_csv("few.csv", index=False)
    unlabelled.assign(label=table["label"][216:234]).to_csv("corpus.csv", index=False)
    table[216:220].assign(image="images/missing.png").to_csv("invalid.csv", index=False)
    Path("prompt.txt").write_text("Post: {text}\nIs it {labels} toward {target}?\n")
    Path("study.toml").write_text(STUDY)
    return dict(zip(table["text"], table["label"], strict=True))


def make_reply(body, labels_by_text):
    """Return a completion that depends on the whole request, and whose verdict is usually the post's label."""
    rng = random.Random(hashlib.sha256(json.dumps(body, sort_keys=True).encode()).digest())
    prompt = scripted.prompt_of(body)
    label = next((label for text, label in labels_by_text.items() if text in prompt), None)
    verdict = label if label and rng.random() < 0.85 else rng.choice(LABELS)
    reasoning = " ".join(rng.choices(tiny.FILLER, k=4))
    if not all(name in prompt for name in LABELS):
        return scripted.completion(f"{reasoning}.")
    probability = rng.uniform(0.5, 0.9)
    logprobs = {name: math.log(probability if name == verdict else (1 - probability) / 2) for name in LABELS}
    text = verdict if "structured_outputs" in body else f"{reasoning}. Stance: {verdict}"
    return scripted.completion(text, tail=[(verdict, logprobs)] if body.get("logprobs") else None)


def run_command(command, server):
    """Return the exit status and the parsed `--json` output of `command`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([*shlex.split(command.replace("{url}", server.url)), "--json"])
    return status, json.loads(output.getvalue())


def run_successfully(command, server):
    status, output = run_command(command, server)
    assert status == 0, (command, output)
    return output


def quantize_weights(path):
    """Replace each large matrix in the safetensors file `path` with its ternary approximation."""
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if tensor.size > 50_000:
            mask = np.abs(tensor) > 0.7 * np.abs(tensor).mean()
            tensors[name] = np.where(mask, np.sign(tensor) * np.abs(tensor[mask]).mean(), 0).astype(np.float32)
    save_file(tensors, path)


def record_cached_commands(server):
    for name, command in CACHED_COMMANDS.items():
        run_successfully(f"{command} --out expected/{name}.parquet {get_runs_option(command)}", server)
    shutil.rmtree("unused_runs")
    run_successfully(f"{CACHED_COMMANDS['vllm_generate']} --out generated.csv", server)
    return {"commands": CACHED_COMMANDS, "hub_revisions": {model: hub_revision(model) for model in HUB_MODELS}}


def get_runs_option(command):
    return "--runs unused_runs" if command.startswith("zeroshot") else ""


def record_runs(server):
    runs = {}

    def record_run(name, command):
        output = run_successfully(command, server)
        runs[name] = {"command": command, "directory": output["run"], "name": output["name"]}
        runs[name] |= {"kind": stancelab.Run.open(output["run"]).record["kind"], "metrics": output["metrics"]}

    for name, options in TRAINING_OPTIONS.items():
        record_run(name, f"train generated.csv {options}")
    for path in Path(runs["dime"]["directory"]).glob("*/weights.safetensors"):
        quantize_weights(path)
    record_run("zeroshot", f"zeroshot generated.csv {VLLM}")
    record_run("scored", "score generated.csv --prediction rationale --name verdicts")
    record_run("combined", f"combine {runs['concat']['directory']} generated.csv {VLLM}")
    record_run("combined_columns", f"combine {runs['text']['directory']} generated.csv --verdicts rationale")

    for run in runs.values():
        if run["kind"] in ("trained", "combined"):
            requires_llm = run["kind"] == "combined" or stancelab.Run.open(run["directory"]).generated_inputs
            run["predict"] = f"predict {run['directory']} unlabelled.csv {VLLM if requires_llm else ''}".strip()
    runs["cascade"] = runs["combined"] | {"predict": runs["combined"]["predict"] + " --llm-share 0.25"}
    for name, run in runs.items():
        if "predict" in run:
            output = run_successfully(f"{run['predict']} --out expected/predict_{name}.parquet", server)
            assert sum(count > 0 for count in output["labels"].values()) > 1, f"{name} predicts a single label"
    ablation = {"command": ABLATION, "findings": run_successfully(ABLATION, server)["findings"]}
    prevalence = f"prevalence {runs['concat']['directory']} corpus.csv"
    shares = run_successfully(prevalence, server)["shares"]
    return {"runs": runs, "ablation": ablation, "prevalence": {"command": prevalence, "shares": shares}}


@contextlib.contextmanager
def copy_workspace():
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(".", directory, dirs_exist_ok=True)
        with contextlib.chdir(directory):
            yield


def record_json_keys(runs, server):
    """Run each command on a copy of the workspace. Except in the demo, `server` rejects every request."""
    text, concat, zeroshot, combined = (runs[name]["directory"] for name in ("text", "concat", "zeroshot", "combined"))
    prices = "--price-in 1 --price-out 2"
    commands = {
        "demo": "demo",
        "check": "check posts.csv",
        "check_problems": "check invalid.csv",
        "error": "check missing.csv",
        "generate": f"generate new.csv {VLLM} {prices} --out out.csv",
        "generate_dry_run": f"generate new.csv {VLLM} {prices} --max-tokens 7 --dry-run",
        "generate_failures": f"generate few.csv {VLLM} --max-tokens 7 --out out.csv",
        "zeroshot": runs["zeroshot"]["command"],
        "zeroshot_dry_run": f"zeroshot new.csv {VLLM} {prices} --max-tokens 7 --dry-run",
        "train": "train generated.csv --model text --set epochs=1",
        "combine": runs["combined"]["command"],
        "score": runs["scored"]["command"],
        "ablate": ABLATION,
        "compare": f"compare {text} {zeroshot} {combined}",
        "compare_details": f"compare {text} {zeroshot} {combined} --details",
        "report": f"report {zeroshot} --out report.html --figures figures",
        "run": "run study.toml",
        "run_dry_run": "run study.toml --dry-run",
        "predict": f"predict {concat} unlabelled.csv --out out.csv",
        "predict_cascade": f"{runs['cascade']['predict']} --out out.csv",
        "prevalence": f"prevalence {concat} corpus.csv",
        "cache_stats": "cache stats",
        "cache_verify": "cache verify",
        "cache_export": "cache export out.jsonl.gz",
        "cache_import": "cache import replies.jsonl.gz --cache imported",
        "cache_prune": "cache prune",
    }
    # The demo's keys do not depend on its models, so the scripted server and the tiny encoders replace them.
    demonstration.SMOL_VLM = stancelab.LLM(name="vllm:m", base_url=server.url)
    demonstration.SMALL_TOWERS = {"epochs": 1}
    snapshots = {}
    for name, command in commands.items():
        with copy_workspace():
            status, output = run_command(command, server)
        server.script = lambda body: scripted.error(400)
        snapshots[name] = {"command": command, "status": status, "keys": get_key_structure(output)}
    return snapshots


def record_python_api(runs, json_keys, server):
    """The manual promises that a result has the fields that `--json` prints, and a DataFrame as `table`."""
    text, concat, zeroshot = (runs[name]["directory"] for name in ("text", "concat", "zeroshot"))
    settings = {"epochs": 6, "lr_text": 3e-3, "lr_head": 5e-3, "mixed_precision": False}
    llm = {"llm": "vllm:m", "base_url": "{url}"}
    calls = {
        "check": (["posts.csv"], {}),
        "generate": (["new.csv"], llm | {"tasks": "rationale"}),
        "zeroshot": (["generated.csv"], llm),
        "train": (["generated.csv", "text"], {"seeds": [1], "settings": settings}),
        "combine": ([concat, "generated.csv"], llm),
        "score": (["generated.csv"], {"prediction": "rationale", "name": "verdicts"}),
        "ablate": (["generated.csv", "tmpt"], {"seeds": [1], "settings": settings | {"hidden": 16}}),
        "compare": ([[text, zeroshot]], {}),
        "report": ([[zeroshot]], {"out": "report.html"}),
        "run": (["study.toml"], {}),
        "predict": ([concat, "unlabelled.csv"], {}),
        "prevalence": ([concat, "corpus.csv"], {}),
        "cache.stats": ([], {}),
        "cache.verify": ([], {}),
        "cache.export_cache": (["out.jsonl.gz"], {}),
        "cache.import_cache": (["replies.jsonl.gz"], {}),
        "cache.prune": ([], {}),
    }
    parameters, results = {}, {}
    for name in [*calls, "load", "demo"]:
        signature = inspect.signature(operator.attrgetter(name)(stancelab))
        parameters[name] = [each.name for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    for name, (args, kwargs) in calls.items():
        with copy_workspace():
            function = operator.attrgetter(name)(stancelab)
            result = function(
                *args, **{key: server.url if value == "{url}" else value for key, value in kwargs.items()}
            )
        results[name] = {"args": args, "kwargs": kwargs}
        if isinstance(result, dict):
            results[name]["keys"] = list(result)
            continue
        results[name]["attributes"] = list(json_keys[name]["keys"])
        assert all(hasattr(result, attribute) for attribute in results[name]["attributes"]), name
        if hasattr(result, "table"):
            results[name]["table_columns"] = list(result.table.columns)
    return {"exports": [*stancelab.__all__, "cache"], "parameters": parameters, "results": results}


def replace_root(root):
    """Replace the absolute path `root` with `{root}`, and check that no file still contains it."""
    for path in sorted(filter(Path.is_file, Path().rglob("*"))):
        if path.suffix == ".parquet":
            table = pd.read_parquet(path)
            if "image" in table and table["image"].str.contains(root, regex=False).any():
                table["image"] = table["image"].str.replace(root, "{root}", regex=False)
                table.to_parquet(path, index=False)
            assert root not in table.to_csv(), path
        elif path.suffix == ".json" and root in path.read_text():
            path.write_text(path.read_text().replace(root, "{root}"))
        assert root.encode() not in path.read_bytes(), path


def clear_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_fixtures():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        labels_by_text = write_tables()
        for name, kind in ENCODER_KINDS.items():
            Path(ENCODERS[name]).parent.mkdir(exist_ok=True)
            Path(tiny.Encoders(Path())(kind)).rename(ENCODERS[name])
        with scripted.Server(lambda body: make_reply(body, labels_by_text)) as server:
            snapshots = {"cached_commands": record_cached_commands(server), "runs": record_runs(server)}
            run_successfully("cache export replies.jsonl.gz", server)
            runs = snapshots["runs"]["runs"]
            snapshots["json_keys"] = record_json_keys(runs, server)
            snapshots["python_api"] = record_python_api(runs, snapshots["json_keys"], server)
        snapshots["run_record_keys"] = {
            name: get_key_structure(json.loads(Path(runs[name]["directory"], "run.json").read_text()))
            for name in ("auto", "tmpt_rationale", "text", "zeroshot", "scored", "combined")
        }
        replace_root(str(Path.cwd()))
        OUTPUT_DIRECTORY.mkdir(exist_ok=True)
        with tarfile.open(OUTPUT_DIRECTORY / "workspace.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=clear_metadata)
    for name, snapshot in snapshots.items():
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(snapshot, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures()
