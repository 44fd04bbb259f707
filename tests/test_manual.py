import logging
import os
import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest

from stancelab import compare
from stancelab.commands.demo import DEMO_LLM
from stancelab.fusion import settings
from stancelab.fusion.registry import MODELS
from stancelab.llm.registry import ENGINES
from stancelab.reasoning.registry import TASKS
from tests import manual
from tests.llm.tiny_nli import save_nli_model

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in manual.ROOT.glob("docs/*.md"))]
TUTORIAL = "docs/tutorial.md"
PAGES_TESTED_ELSEWHERE = (TUTORIAL, "docs/corpus.md", "docs/reference.md", "docs/scaling.md")
"""The reference is generated from docstrings, and the tests of `prevalence` and of Ray run the other two pages."""
EXTENSION_DIRECTORY = manual.ROOT / "tests" / "extension"


@pytest.fixture
def example_tables(posts_file):
    """Write the tables that the examples read."""
    posts = pd.read_csv(posts_file).replace({"favor": "support"})  # The verdict of the vLLM stub.
    posts.to_csv("posts.csv", index=False)
    posts[["text", "image", "target"]].assign(text="A new " + posts["text"]).to_csv("new.csv", index=False)
    verdicts = posts["label"].sample(frac=1, random_state=0).to_numpy()
    posts.assign(rationale="It says so. Stance: " + verdicts).to_csv("out.csv", index=False)


@pytest.fixture
def stub_models(encoders, tiny_default_encoders, monkeypatch):
    """Replace vLLM with the scripted server and the encoders with tiny ones, which train for few steps."""
    manual.write_vllm_stub(Path.cwd())
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(settings.ENCODERS, "minilm", encoders("bert"))
    monkeypatch.setitem(settings.ENCODERS, "dinov2", encoders("dinov2"))
    monkeypatch.setattr(settings, "MIN_STEP_COUNT", 1)
    monkeypatch.setattr("stancelab.commands.zeroshot.DEFAULT_LLM", f"nli:{save_nli_model(Path('nli').absolute())}")


@pytest.fixture
def isolate_global_state(monkeypatch):
    """Make the example extensions importable, and undo the examples' registrations and logging configuration."""
    monkeypatch.syspath_prepend(EXTENSION_DIRECTORY)
    for registry in MODELS, TASKS, ENGINES:
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    root_logger = logging.getLogger()
    monkeypatch.setattr(root_logger, "handlers", list(root_logger.handlers))
    previous_level = root_logger.level
    yield
    root_logger.setLevel(previous_level)


def test_the_tutorial_runs_in_an_empty_directory(server, stub_models):
    assert manual.run_page(TUTORIAL, {DEMO_LLM.name: f"vllm:m@{server.url}"}) >= 10
    assert len(compare().systems) == 4


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in PAGES_TESTED_ELSEWHERE and manual.read_code_blocks(page)]
)
def test_the_examples_run(page, example_tables, stub_models, isolate_global_state):
    assert manual.run_page(page, {"[labels.favor]": "[labels.support]"}) >= 2


@pytest.mark.parametrize("kind", ["model", "task", "engine"])
def test_each_example_extension_is_short_and_quoted_exactly(kind):
    source = (EXTENSION_DIRECTORY / f"example_{kind}.py").read_text(encoding="utf-8")
    assert manual.CodeBlock("python", source) in manual.read_code_blocks("docs/extensions.md")
    assert len(source.splitlines()) < 30


def test_the_example_entry_points_resolve(isolate_global_state):
    (code,) = (code for language, code in manual.read_code_blocks("docs/extensions.md") if language == "toml")
    entry_points = tomllib.loads(code)["project"]["entry-points"]
    for registry in MODELS, TASKS, ENGINES:
        (object_name,) = entry_points[f"stancelab.{registry.kind}s"].values()
        assert resolve_name(object_name)


def test_the_architecture_page_has_the_current_layers_and_format_versions():
    text = (manual.ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    project = tomllib.loads((manual.ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    assert re.findall(r"^\| `([a-z]+)` \|", text, re.M) == " | ".join(layers).split(" | ")
    source_directory = manual.ROOT / "stancelab"
    assert {module: version for version, module in re.findall(r"\| (\d+) \| `(\S+\.py)` \|", text)} == {
        path.relative_to(source_directory).as_posix(): version
        for path in source_directory.rglob("*.py")
        for version in re.findall(r"^\w*FORMAT = (\d+)", path.read_text(encoding="utf-8"), re.M)
    }


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_local_link_resolves(page):
    path = manual.ROOT / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
