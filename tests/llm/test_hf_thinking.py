"""A thinking model's reasoning never becomes a cell."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from stancelab import generate
from stancelab.llm.engines.hf import prompts
from stancelab.llm.engines.hf.model import ChatModel
from tests.llm import tiny_llms

REASONING = "Stance: against"


@pytest.fixture
def generate_cell(get_llm_directory, monkeypatch):
    """Run a task on a model whose chat template ends in `template_suffix`, and that is forced to emit `text`."""

    def run_task(task, template_suffix, text):
        shutil.copytree(get_llm_directory("qwen3"), "model")
        Path("model/chat_template.jinja").write_text(tiny_llms.create_chat_template() + template_suffix)
        token_ids = iter(tiny_llms.create_tokenizer().encode(text, add_special_tokens=False))

        def force_token(model, attention, logits_to_keep=None, **inputs):
            logits = compute_logits(model, attention, **inputs)
            if logits_to_keep is None:  # It is a decode step.
                logits[:, next(token_ids, tiny_llms.TOKEN_IDS["</s>"])] = torch.inf
            return logits

        compute_logits = ChatModel.compute_logits
        monkeypatch.setattr(ChatModel, "compute_logits", force_token)
        monkeypatch.setattr(prompts, "REASONING_TOKENS", 30)
        Path("model/generation_config.json").unlink()
        table = pd.DataFrame({"text": "A", "target": "trams", "label": ["favor", "against"]})
        result = generate(table, "hf:./model", tasks=task, max_tokens=20, dtype="float32")
        return result.failures[0].reason if result.failures else result.table[task][0]

    return run_task


@pytest.mark.parametrize(
    ("task", "template_suffix", "text", "expected"),
    [
        ("summary", "<think>\n", f"{REASONING}</think>Likes trams.", "Likes trams."),
        ("summary", "", "<think>Hm</think>Likes trams.", "Likes trams."),
        ("summary", "{% if enable_thinking is not false %}<think>{% endif %}", "Likes trams.", "Likes trams."),
        ("verdict", "<think>", f"{REASONING}</think>favor", "favor"),
    ],
)
def test_a_cell_has_only_the_answer(generate_cell, task, template_suffix, text, expected):
    assert generate_cell(task, template_suffix, text) == expected


@pytest.mark.parametrize(("task", "template_suffix", "tag"), [("verdict", "<think>", ""), ("summary", "", "<think>")])
def test_reasoning_that_is_cut_off_fails_its_row(generate_cell, task, template_suffix, tag):
    assert "cut off before its answer" in generate_cell(task, template_suffix, tag + REASONING * 9)
