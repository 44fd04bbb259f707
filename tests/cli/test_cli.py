import logging
import subprocess
import sys
from pathlib import Path

import pytest

from stancelab import generate, zeroshot
from stancelab.cli import main
from stancelab.fusion.registry import MODELS
from stancelab.llm.registry import ENGINES
from stancelab.reasoning.registry import TASKS


def test_every_command_prints_text_and_json(posts_file, server, tiny_settings, run_command):
    llm = ["--llm", "vllm:m", "--base-url", server.url]
    settings = [f"--set={key}={value}" for key, value in (tiny_settings | {"epochs": 1}).items()]

    def check_output(arguments, expected_keys, expected_text):
        status, result, _ = run_command(*arguments, "--json")
        assert status == 0 and expected_keys <= result.keys(), result
        status, text, _ = run_command(*arguments)
        assert status == 0 and expected_text in text
        return result

    check_output(["check", posts_file], {"posts", "labels", "splits", "problems"}, "12 posts")
    check_output(["generate", posts_file, *llm, "--dry-run"], {"estimate"}, "12 to make")
    check_output(["generate", posts_file, *llm, "--out", "g.csv"], {"cached", "generated", "failed"}, "12 cached")
    check_output(["zeroshot", "g.csv", *llm, "--out", "z.csv"], {"run", "metrics"}, "accuracy 0.333")
    check_output(["score", "g.csv", "z.csv", "--name", "again"], {"run", "metrics"}, "accuracy 0.333")
    check_output(["ablate", "g.csv", "--model=text", "--seeds=1", *settings], {"arms"}, "no detectable difference")
    check_output(["compare"], {"systems"}, "text+rationale")
    check_output(["compare", "--format", "markdown"], {"systems"}, "| text+rationale |")
    check_output(["report", "--out", "r.html"], {"out"}, "r.html")
    check_output(["cache", "stats"], {"replies"}, "replies: 24")
    check_output(["cache", "verify"], {"damaged"}, "damaged: none")
    run = check_output(["train", "g.csv", "--model", "dime", *settings], {"run", "metrics"}, "dime+rationale")["run"]
    check_output(["predict", run, "g.csv", "--out", "p.xlsx"], {"labels"}, "Predicted:")
    check_output(["predict", run, posts_file, *llm, "--dry-run"], {"estimate"}, "12 cached, 0 to make")
    check_output(["prevalence", run, "g.csv"], {"shares"}, "Naive count")
    check_output(["combine", run, "g.csv", *llm, "--dry-run"], {"estimate"}, "0 to make")
    check_output(["combine", run, "g.csv", *llm], {"run", "metrics"}, "--llm-share")
    assert run_command("export", run, "first", "--json")[1]["output_directory"].endswith("first")
    assert "Exported dime+rationale to" in run_command("export", run, "second")[1]
    check_output(["predict", "second", "g.csv", "--out", "e.csv"], {"labels"}, "Wrote e.csv")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check missing.csv", "There is no file missing.csv"),
        ("check multiclimat:x", "Did you mean 'multiclimate'"),
        ("generate posts.csv --llm gpt --out o.csv", "ENGINE:MODEL"),
        ("generate posts.csv --llm vllm:m", "--out is required unless --dry-run is set."),
        ("generate posts.csv --llm vllm:m --out o.doc", "not a table"),
        ("generate posts.csv --llm vllm:m --out posts.csv/o.csv", "not a writable"),
        ("generate posts.csv --llm vllm:m --out o.csv --max-cost 1", "--price-in"),
        ("generate posts.csv --llm vllm:m --out o.csv --tasks captoin", "Did you mean 'caption'"),
        ("generate posts.csv --llm vllm:m --out o.csv --llm-set timout=1", "Did you mean 'timeout'"),
        ("zeroshot posts.csv --llm vllm:m --cot --prompt verdict=p.txt", "--prompt must be rationale=FILE"),
        ("predict runs/a posts.csv", "--out is required unless --dry-run is set."),
        ("compare", "There is no run"),
        ("compare --out t.doc", "--out must end in"),
        ("compare --out t.csv --format latex", "--format is latex"),
        ("report --out posts.csv", "must end in .html"),
        ("score posts.csv --name x", "no column 'prediction'"),
        ("cache stats", "not a stancelab cache"),
    ],
)
def test_invalid_input_gives_status_2_and_one_line(posts_file, run_command, command, message):
    status, output, messages = run_command(*command.split())
    assert (status, output, messages.count("\n")) == (2, "", 1)
    assert message in messages


def test_an_error_is_printed_as_json(run_command):
    status, result, _ = run_command("check", "missing.csv", "--json")
    assert (status, result) == (2, {"error": "Error: There is no file missing.csv."})


def test_check_gives_status_2_for_an_invalid_row(posts_file, run_command):
    Path("images/0.png").unlink()
    status, output, _ = run_command("check", posts_file)
    assert status == 2 and "1 problem(s)" in output


def test_warnings_are_printed_only_while_the_command_runs(posts_file, server, run_command):
    logger = logging.getLogger("stancelab")
    expected_state = list(logger.handlers), logger.level
    Path("images/0.png").unlink()
    llm = ["--llm", "vllm:m", "--base-url", server.url]
    for _ in range(2):
        status, _, messages = run_command("generate", posts_file, *llm, "--dry-run", "--skip-bad", "--json")
        assert status == 0 and messages.count("Warning: Skipping 1 row(s)") == 1
    assert (logger.handlers, logger.level) == expected_state


@pytest.mark.parametrize(("command", "registry"), [("train", MODELS), ("generate", TASKS), ("zeroshot", ENGINES)])
def test_help_lists_the_registered_names(capsys, monkeypatch, command, registry):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    registry.register("custom", registry[next(iter(registry))])
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert ", ".join(registry) in " ".join(capsys.readouterr().out.split())


def list_imported_modules(statement):
    program = f"import sys, stancelab.cli as cli; {statement}; print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stderr.split()
    )


def test_building_the_parser_imports_no_dependency():
    assert not list_imported_modules("cli.build_parser().format_help()") & {"pandas", "pydantic", "rich"}


def test_commands_without_a_model_do_not_import_torch(posts_file, server_options):
    generate(posts_file, **server_options)
    zeroshot(posts_file, **server_options)
    commands = [
        ["check", "posts.csv"],
        ["compare"],
        ["generate", "posts.csv", "--llm", "vllm:m", "--base-url", server_options["base_url"], "--out", "o.csv"],
    ]
    assert "torch" not in list_imported_modules(f"assert not any(map(cli.main, {commands}))")


def test_exit_reports_no_leaked_objects():
    pytest.importorskip("triton")
    program = "import triton; from stancelab.cli import main; main(['cache', 'stats'])"
    process = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert "leaked" not in process.stderr
