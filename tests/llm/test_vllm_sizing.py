import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from stancelab import LLM
from stancelab.data.images import ImageFile
from stancelab.llm.engines.vllm.sizing import Capacity, plan_launch
from stancelab.llm.messages import Message, Request

IMAGE = ImageFile("image.png", "digest")
QWEN_MAX_PIXELS = 12_845_056
QWEN_7B_BYTES = 16_584_333_312


@pytest.fixture(autouse=True)
def install_gpus(monkeypatch):
    """Return a function that makes `nvidia-smi` list a 24 GB GPU for each amount of free memory, in MiB."""

    def install(*free_mibs):
        lines = [f"{index}, GPU-{index}ab, NVIDIA L4, 23034, {free_mib}" for index, free_mib in enumerate(free_mibs)]
        Path("nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        Path("nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install()
    return install


def create_qwen(weight_bytes=QWEN_7B_BYTES, max_pixels=QWEN_MAX_PIXELS, **settings):
    Path("qwen").mkdir(exist_ok=True)
    config = {"image_processor_type": "Qwen2VLImageProcessor", "max_pixels": max_pixels}
    Path("qwen/preprocessor_config.json").write_text(json.dumps(config))
    Path("qwen/model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": weight_bytes}}))
    return LLM(name="vllm:qwen", **settings)


def plan_requests(llm, *requests):
    return plan_launch(llm, Capacity().extend_to(Capacity.from_requests(requests, llm.image_size)))


def test_qwen_on_one_24_gb_gpu_reserves_only_what_its_posts_need(install_gpus):
    install_gpus(22700)
    assert plan_requests(create_qwen(), Request.from_prompt("word " * 250, IMAGE, max_tokens=400)).options == {
        "max-model-len": "8192",
        "max-num-seqs": "64",
        "limit-mm-per-prompt": '{"image": {"count": 1, "width": 1024, "height": 1024}, "video": 0, "audio": 0}',
        "mm-processor-kwargs": '{"max_pixels": 1115136}',
        "tensor-parallel-size": "1",
        "gpu-memory-utilization": "0.92",
    }


@pytest.mark.parametrize(("example_count", "expected_context"), [(3, "20480"), (12, "auto")])
def test_few_shot_images_count_toward_the_limits(example_count, expected_context):
    example = Message("user", (IMAGE, "A post.")), Message("assistant", ("favor",))
    options = plan_requests(create_qwen(), Request((*example * example_count, example[0]))).options
    assert options["max-model-len"] == expected_context
    assert json.loads(options["limit-mm-per-prompt"])["image"]["count"] == example_count + 1


@pytest.mark.parametrize(
    ("free_mibs", "weight_bytes", "visible_devices", "expected_indices", "expected_utilization"),
    [
        ([3000, 22700, 22000], QWEN_7B_BYTES, None, ["1"], "0.92"),
        ([20000], QWEN_7B_BYTES, None, ["0"], "0.82"),
        ([22700] * 3, 2 * QWEN_7B_BYTES, None, ["0", "1"], "0.92"),
        ([22700] * 8, 4 * QWEN_7B_BYTES, None, ["0", "1", "2", "3"], "0.92"),
        ([22700] * 4, 2 * QWEN_7B_BYTES, "3, GPU-1ab", ["1", "3"], "0.92"),
        ([22700], QWEN_7B_BYTES, "", [], None),
        (["[N/A]"], QWEN_7B_BYTES, None, [], None),
    ],
)
def test_model_gets_the_fewest_gpus_that_hold_it(
    install_gpus, monkeypatch, free_mibs, weight_bytes, visible_devices, expected_indices, expected_utilization
):
    install_gpus(*free_mibs)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    options, gpus = plan_requests(create_qwen(weight_bytes))
    assert [gpu.bus_index for gpu in gpus] == expected_indices
    assert int(options.get("tensor-parallel-size", 0)) == len(expected_indices)
    assert options.get("gpu-memory-utilization") == expected_utilization


def test_ray_replica_uses_all_its_gpus(install_gpus):
    install_gpus(22700, 22700)
    assert plan_requests(create_qwen(ray="auto", replica_gpus=2)).options["tensor-parallel-size"] == "2"


def test_options_of_the_user_replace_the_derived_ones(install_gpus):
    install_gpus(22700, 22700)
    arguments = "-tp 2 --max_model_len=512 --limit-mm-per-prompt.image 4 --mm-processor-kwargs '{}'"
    assert plan_requests(create_qwen(vllm_args=arguments)) == ({"max-num-seqs": "64"}, [])
    assert plan_requests(create_qwen(vllm_args="--config server.yaml")) == ({}, [])


def test_max_pixels_is_never_raised():
    assert "mm-processor-kwargs" not in plan_requests(create_qwen(max_pixels=1_003_520)).options


@pytest.mark.parametrize("image_size", [64, 1024, 1500, 3500])
def test_max_pixels_resizes_no_image_of_a_request(image_size):
    options = plan_requests(create_qwen(image_size=image_size)).options
    max_pixels = json.loads(options["mm-processor-kwargs"])["max_pixels"]
    sides = st.integers(image_size - 40, image_size)

    @given(sides, sides, st.sampled_from([(28, 3136), (32, 65536)]))
    def check_size(height, width, factor_and_min_pixels):
        expected = smart_resize(height, width, *factor_and_min_pixels, QWEN_MAX_PIXELS)
        assert smart_resize(height, width, *factor_and_min_pixels, max_pixels) == expected

    check_size()
