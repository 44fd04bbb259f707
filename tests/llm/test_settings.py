import copy
import pickle
import subprocess
import sys

import pytest

from stancelab import LLM, InputError
from stancelab.llm.options import LLMSettingOptions, resolve_llm, resolve_llms, split_options
from stancelab.llm.settings import get_settings_class

URL = "http://localhost:1"


def test_llm_has_the_settings_of_its_engine():
    llm = LLM(name="vllm:m", base_url=f"{URL}/", max_tokens=7)
    assert isinstance(llm, LLM) and (llm.engine, llm.model, llm.base_url) == ("vllm", "m", (URL,))
    assert LLM(name="hf:m", tiles=True).tiles
    assert llm == pickle.loads(pickle.dumps(llm)) == copy.deepcopy(llm) == resolve_llm(llm, {})
    assert URL not in repr(llm)


def test_setting_of_another_engine_is_accepted_only_at_its_default():
    assert LLM(name="hf:m", batch=False) == LLM(name="hf:m")
    with pytest.raises(ValueError, match="base_url is only for vllm: and openai:"):
        LLM(name="hf:m", base_url=URL)


@pytest.mark.parametrize(
    ("name", "settings", "expected_message"),
    [
        ("m", {}, "ENGINE:MODEL, where ENGINE is one of hf, vllm, openai"),
        ("hf:", {}, "ENGINE:MODEL"),
        ("vllm:m", {"batch": True}, "batch is only for openai"),
        ("vllm:m", {"max_token": 1}, "Unknown setting 'max_token'. Did you mean 'max_tokens'"),
        ("vllm:m", {"name": "hf:m"}, "as llm="),
        ("vllm:m", {"price_in": 1}, "must be set together"),
        ("vllm:m", {"base_url": URL, "vllm_args": "--seed 1"}, "none to start"),
        ("vllm:m", {"base_url": URL, "ray": "auto"}, "takes no base_url"),
        ("hf:m", {"ray": "auto", "price_in": 1, "price_out": 1}, "takes no price_in"),
    ],
)
def test_invalid_settings_are_reported(name, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_llm(name, settings)


def test_url_with_a_password_is_rejected_without_printing_it():
    with pytest.raises(InputError, match="no key, password") as raised:
        resolve_llm("vllm:m", {"base_url": "http://me:hunter2@localhost"})
    assert "hunter2" not in str(raised.value)


def test_shared_settings_go_to_the_engines_that_accept_them():
    settings = {"base_url": URL, "batch": True, "price_in": 1, "price_out": 2, "max_tokens": 7, "rpm": None}
    llms = resolve_llms({"a": "vllm:m", "b": "openai:m", "c": "hf:m"}, settings)
    assert list(llms.values()) == [
        LLM(name="vllm:m", max_tokens=7, base_url=URL),
        LLM(name="openai:m", max_tokens=7, batch=True, price_in=1, price_out=2),
        LLM(name="hf:m", max_tokens=7),
    ]


def test_only_settings_that_affect_replies_are_recorded():
    llm = LLM(name="openai:m", base_url=URL, batch=True, detail="low", max_tokens=7, concurrency=2)
    assert llm.get_reply_settings() == {"name": "openai:m", "max_tokens": 7, "detail": "low"}
    assert LLM(name="vllm:m", vllm_args="--api-key secret").get_reply_settings() == {"name": "vllm:m"}
    assert LLM(name="hf:m", tiles=True, ray="auto").get_reply_settings() == {"name": "hf:m", "tiles": True}


def test_with_ray_applies_only_to_models_that_stancelab_runs():
    assert LLM(name="hf:m").with_ray("auto").ray == LLM(name="vllm:m").with_ray("auto").ray == "auto"
    for llm in LLM(name="openai:m"), LLM(name="vllm:m", base_url=URL), LLM(name="hf:m", price_in=1, price_out=1):
        assert llm.with_ray("auto") == llm


def test_typed_keywords_match_the_settings_of_the_built_in_engines():
    names = {name for engine in ("hf", "vllm", "openai") for name in get_settings_class(engine).model_fields}
    assert LLMSettingOptions.__optional_keys__ == names - {"name"}
    assert split_options({"target": "t", "rpm": 5}) == ({"target": "t"}, {"rpm": 5})


def test_listing_the_settings_imports_no_heavy_library():
    program = (
        "import sys; from stancelab.llm.settings import get_settings_classes; get_settings_classes(); "
        "assert not sys.modules.keys() & {'aiohttp', 'openai', 'torch', 'transformers', 'ray'}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
