"""Find the cause of a vLLM server's failure in its log, and say what to change."""

import re
from itertools import takewhile

LOG_TAIL_LINE_COUNT = 8
MAX_CAUSE_LENGTH = 1000

_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
_LINE_PREFIX = re.compile(
    r"^(?:\([^()]*pid=\d+\) ?|\[rank\d+\]: ?)*(?:ERROR\b:?(?: [\d-]+ [\d:.,]+)?(?: \[[^]]*\])? ?)?"
)
_ERROR_LINE = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception): |[\w. -]+: error: ")
_CONSEQUENCE = re.compile(r"initialization failed|EngineDeadError|See (?:root cause|stack trace)|Process .* died")
"""Matches the errors that the other processes raise after one has failed. They end the log, but name no cause."""

_CONTEXT_TOO_LONG = r"greater than the derived max_model_len|KV cache is needed"
_REMEDIES = {
    r"Free memory on device": (
        "Another process holds the GPU's memory. Stop it, or select another GPU with CUDA_VISIBLE_DEVICES."
    ),
    _CONTEXT_TOO_LONG: "Lower --max-model-len in --vllm-args, or remove it.",
    r"out of memory|OutOfMemory|No available memory|not enough GPU memory": (
        "The model does not fit. Use a smaller or quantized one (such as an -AWQ checkpoint), lower --image-size or "
        "--concurrency, or pass --vllm-args=--enforce-eager."
    ),
    r"gated repo|GatedRepo": "Accept the model's licence on its Hugging Face page, and set HF_TOKEN.",
    r"not a valid model identifier|Invalid repository ID|Repository Not Found|couldn't connect to": (
        "Check the model's name, and that this machine reaches huggingface.co. A private model needs HF_TOKEN."
    ),
    r"trust_remote_code": "If you trust the model's code, pass --vllm-args=--trust-remote-code.",
    r"architectures? .* (?:not supported|was supported)|does not recognize this architecture": (
        "This version of vLLM does not support the model. Choose another model, or run it with hf:."
    ),
    r"divisible by": "Set --tensor-parallel-size in --vllm-args to a divisor of the model's attention heads.",
    r"Failed to infer device type|libcuda|NVIDIA driver|No CUDA GPUs": (
        "This build of vLLM needs an NVIDIA GPU with a current driver. Without one, use hf: or --base-url."
    ),
    r"undefined symbol|ImportError|ModuleNotFoundError": (
        "vLLM's installation is incomplete, or has another torch than it was built for. Reinstall the vllm extra."
    ),
    r": error: ": "Correct --vllm-args or --vllm-command. The options that stancelab adds are those of vLLM 0.36.",
}


def find_cause(log_text: str) -> str:
    """Return the last error in `log_text` that is not a consequence of another, or else the last lines."""
    lines = [_LINE_PREFIX.sub("", line) for line in _COLOR_CODE.sub("", log_text).splitlines()]
    for index, line in reversed(list(enumerate(lines))):
        if _ERROR_LINE.match(line) and not _CONSEQUENCE.search(line):
            details = takewhile(lambda detail: detail.startswith("  "), lines[index + 1 :])
            return "\n".join([line, *details])[:MAX_CAUSE_LENGTH]
    return "\n".join(lines[-LOG_TAIL_LINE_COUNT:])[-MAX_CAUSE_LENGTH:]


def find_remedy(cause: str) -> str:
    """Return what to change for a known `cause`, or an empty string."""
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause)), "")


def is_context_too_long(cause: str) -> bool:
    """Return whether `--max-model-len` exceeded the model's limit or the memory."""
    return re.search(_CONTEXT_TOO_LONG, cause) is not None
