import pytest

from stancelab.llm.engines.vllm.diagnosis import find_cause, find_remedy

ENGINE_PREFIX = "\x1b[0;36m(EngineCore pid=7)\x1b[0;0m ERROR 01-08 10:46:09 [core.py:1140] "
SERVER_TRACEBACK = [
    *['(APIServer pid=5)   File "core_client.py", line 1, in __init__'] * 40,
    "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}",
]


@pytest.mark.parametrize(
    ("error_lines", "expected_remedy"),
    [
        (["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 260.00 MiB."], "does not fit"),
        (["ValueError: No available memory for the cache blocks."], "does not fit"),
        (
            ["ValueError: Free memory on device cuda:0 (3.1/22.0 GiB) on startup is less than desired"],
            "Another process",
        ),
        (["ValueError: To serve at least one request (128000), (6.84 GiB KV cache is needed"], "--max-model-len"),
        (["OSError: You are trying to access a gated repo."], "HF_TOKEN"),
        (["ImportError: _C.abi3.so: undefined symbol: _ZN3c104cuda"], "another torch"),
        (["vllm: error: unrecognized arguments: --swap-space 4"], "Correct --vllm-args"),
        (
            [
                "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig",
                "  Value error, Model architecture QWenLMHeadModel was supported in vLLM until v0.23.0",
            ],
            "does not support the model",
        ),
    ],
)
def test_cause_is_found_above_the_errors_that_it_caused(error_lines, expected_remedy):
    engine_lines = ["Traceback (most recent call last):", '  File "core.py", line 1', *error_lines]
    warning = "WARNING 01-08 10:46:10 [interface.py:1] ImportError: an optional package is missing"
    cause = find_cause("\n".join([*(ENGINE_PREFIX + line for line in engine_lines), warning, *SERVER_TRACEBACK]))
    assert cause == "\n".join(error_lines)
    assert expected_remedy in find_remedy(cause)


@pytest.mark.parametrize("prefix", ["", "ERROR: ", "(EngineCore pid=7) ERROR ", "ERROR 2027-01-08 10:46:09,120 "])
def test_cause_is_found_with_another_log_format(prefix):
    error_line = "torch.OutOfMemoryError: CUDA out of memory."
    assert find_cause("\n".join([prefix + error_line, "Traceback:", *SERVER_TRACEBACK])) == error_line


def test_log_without_an_error_gives_its_last_lines():
    cause = find_cause("\n".join(f"step {index}" for index in range(20)))
    assert (cause.splitlines()[0], find_remedy(cause)) == ("step 12", "")
