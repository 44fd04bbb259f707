from pathlib import Path

import pytest

from stancelab import InputError
from stancelab.llm.template import Template
from stancelab.reasoning.registry import TASKS


def test_template_substitutes_fields_once_and_keeps_other_braces():
    template = Template("t", 'From: {context}\nPost: {text} on {{ target }}\nAs {"stance": "x"}')
    prompt = template.render({"context": "", "text": "{target} %s", "target": "t"})
    assert prompt == 'Post: {target} %s on t\nAs {"stance": "x"}'


def test_template_cannot_include_the_gold_label():
    Path("prompt.txt").write_text("{text} {label}")
    with pytest.raises(InputError, match="may not include the gold label"):
        Template.read("prompt.txt")


def test_prompt_must_include_the_post_if_its_task_reads_it():
    template = Template("t", "Describe it.")
    assert TASKS["caption"].with_prompt(template).template == template
    with pytest.raises(InputError, match=r"Add \{text\}"):
        TASKS["summary"].with_prompt(template)
