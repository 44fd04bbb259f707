import re

import pytest

from docs.make_reference import REFERENCE_PATH, build_reference


@pytest.fixture(scope="module")
def reference():
    return build_reference()


@pytest.mark.parametrize(
    "name", ["StanceClassifier", "Annotator.annotate", "export_model", "register_model", "register_task", "load"]
)
def test_the_reference_has_the_full_docstring(reference, name):
    section = re.search(rf"^#+ {name}\n(.*?)^###", reference, re.M | re.S)[1]
    assert "**Args:**" in section and "```pycon" in section


def test_the_reference_is_up_to_date(reference):
    assert REFERENCE_PATH.read_text(encoding="utf-8") == reference, "run: python -m docs.make_reference"
