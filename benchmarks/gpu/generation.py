"""Check and time `hf:` beside transformers' own batched generation, on 7B models with random weights.

Times exclude loading the model. Random weights almost never emit a stop token, so all replies have the same length,
which favors the static batches of `generate`.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from PIL import Image

from benchmarks.gpu.fixtures import create_posts, exclude_cudnn_attention, measure
from benchmarks.gpu.random_llms import RandomLLM, build_mistral, build_qwen
from stancelab.backend.device import get_device, get_total_memory
from stancelab.llm.engines.hf import limits
from stancelab.llm.template import Template
from stancelab.reasoning.annotator import Annotator

PROMPTS = {
    "rationale": "Post: {text}\nTarget: {target}\nExplain what stance the post and its image take toward the target.",
    "caption": "Describe this image in two sentences, and quote any words in it.",
    "summary": "Text: {text}\nSummarize this text, keeping what bears on {target}.",
}
WARM_UP_POST_COUNT = 2
CHECKED_POST_COUNT = 4
MEMORY_CAP_BYTES = 24e9
GENERATE_BATCH_OPTIONS = {"page_size": 32, "num_blocks": 2048, "max_batch_tokens": 2048}
MAX_MEAN_LOGIT_GAP = 0.1
"""For random weights, an unrelated token is about 5 below the top logit, far beyond bfloat16 rounding."""


@dataclass
class Workload:
    name: str
    llm: RandomLLM
    tasks: tuple[str, ...]
    posts: pd.DataFrame
    warm_up_posts: pd.DataFrame
    max_tokens: int
    batch_sizes: tuple[int, ...]


def _load_image(path: str) -> Image.Image:
    image = Image.open(path).convert("RGB")
    image.thumbnail((1024, 1024), Image.Resampling.LANCZOS)
    return image


def _load_images(posts: pd.DataFrame) -> list[Image.Image]:
    with ThreadPoolExecutor() as executor:
        return list(executor.map(_load_image, posts.get("image", [])))


def _format_chats(llm: RandomLLM, posts: pd.DataFrame, task: str) -> list[str]:
    image_parts = [{"type": "image"}] if "image" in posts else []
    chats = [
        [{"role": "user", "content": [*image_parts, {"type": "text", "text": PROMPTS[task].format(**row)}]}]
        for row in posts.to_dict("records")
    ]
    return list(llm.processor.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))


def _encode_chats(llm: RandomLLM, chats: list[str], images: list[Image.Image]) -> Any:
    image_options = {"images": images, "device": get_device()} if images else {}
    return llm.processor(text=chats, padding=True, return_tensors="pt", **image_options).to(get_device())


def run_generate(workload: Workload, posts: pd.DataFrame, batch_size: int) -> None:
    """Run a tuned script: each image is decoded once in threads and resized on the GPU, and no kernel is compiled."""
    llm = workload.llm
    for start in range(0, len(posts), batch_size):
        batch = posts[start : start + batch_size]
        images = _load_images(batch)
        for task in workload.tasks:
            inputs = _encode_chats(llm, _format_chats(llm, batch, task), images)
            with exclude_cudnn_attention():
                output_ids = llm.model.generate(**inputs, max_new_tokens=workload.max_tokens, do_sample=False)
            llm.tokenizer.batch_decode(output_ids[:, inputs["input_ids"].shape[1] :])


def run_generate_batch(workload: Workload) -> None:
    """Run transformers' continuous batching, which accepts only text."""
    llm = workload.llm
    config = transformers.GenerationConfig(
        max_new_tokens=workload.max_tokens, do_sample=False, eos_token_id=llm.tokenizer.eos_token_id
    )
    # FlashAttention is a separate package or a download.
    batching_config = transformers.ContinuousBatchingConfig(auto_switch_to_flash=False, **GENERATE_BATCH_OPTIONS)
    for task in workload.tasks:
        token_ids = llm.tokenizer(_format_chats(llm, workload.posts, task))["input_ids"]
        outputs = llm.model.generate_batch(token_ids, config, batching_config).values()
        assert len(llm.tokenizer.batch_decode([output.generated_tokens for output in outputs])) == len(token_ids)


def time_stancelab(workload: Workload, name: str) -> tuple[dict[str, Any], pd.DataFrame]:
    """Time `annotate` with a loaded model and a cold cache. Return the result and the annotated posts."""
    llm = workload.llm
    options = {"prompts": {task: Template(task, PROMPTS[task]) for task in workload.tasks}}
    with (
        llm.patch_loading(),
        tempfile.TemporaryDirectory() as cache,
        Annotator(
            f"hf:{llm.directory}", workload.tasks, cache=cache, max_tokens=workload.max_tokens, **options
        ) as annotator,
    ):
        annotator.annotate(workload.warm_up_posts)
        with measure(f"{workload.name}: {name}") as result:
            table = annotator.annotate(workload.posts)
            result |= {"replies": annotator.stats_.generated, "tokens": annotator.stats_.tokens.completion_tokens}
    assert not annotator.stats_.failed, annotator.stats_.failures[0]
    return result, table


@torch.inference_mode()
def check_replies(workload: Workload, table: pd.DataFrame) -> dict[str, float]:
    """Check that the replies are greedy under plain transformers, given the tokens that precede each of theirs.

    Whole replies cannot be compared with those of `generate`, as rounding in bfloat16 soon breaks a near tie.
    """
    llm, logit_gaps = workload.llm, []
    posts = table[:: max(1, len(table) // CHECKED_POST_COUNT)]
    images = _load_images(posts)
    for task in workload.tasks:
        for index, (chat, reply) in enumerate(zip(_format_chats(llm, posts, task), posts[task], strict=True)):
            inputs = _encode_chats(llm, [f"{chat} {reply}"], images[index : index + 1])
            reply_length = len(llm.tokenizer.encode(reply))
            with exclude_cudnn_attention():
                logits = llm.model(**inputs, logits_to_keep=reply_length + 1).logits[0, :-1].float()
            logit_gaps.append(logits.amax(1) - logits.gather(1, inputs["input_ids"][0, -reply_length:, None])[:, 0])
    gaps = torch.cat(logit_gaps)
    result = {"greedy_token_share": (gaps == 0).float().mean().item(), "mean_logit_gap": gaps.mean().item()}
    assert result["mean_logit_gap"] < MAX_MEAN_LOGIT_GAP, result
    return {name: round(value, 4) for name, value in result.items()}


def time_workload(workload: Workload) -> list[dict[str, Any]]:
    results = []
    run_generate(workload, workload.warm_up_posts, WARM_UP_POST_COUNT)
    for batch_size in workload.batch_sizes:
        with measure(f"{workload.name}: generate, batch size {batch_size}") as result:
            run_generate(workload, workload.posts, batch_size)
        results.append(result)
    if "image" not in workload.posts:
        with measure(f"{workload.name}: generate_batch") as result:
            run_generate_batch(workload)
        results.append(result)
    result, table = time_stancelab(workload, "stancelab")
    result["speedup"] = round(min(baseline["seconds"] for baseline in results) / result["seconds"], 2)
    return [*results, result | check_replies(workload, table)]


@contextmanager
def cap_gpu_memory() -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY_CAP_BYTES / get_total_memory()))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def time_under_memory_cap(workload: Workload) -> list[dict[str, Any]]:
    """Run under the cap twice: sizing batches as usual, and forcing out-of-memory errors by overstating free memory."""
    results = []
    overstated_memory = patch.object(limits, "get_free_memory", get_total_memory)
    for name, context in (("24 GB cap", nullcontext()), ("24 GB cap, forced out of memory", overstated_memory)):
        initial_error_count = torch.cuda.memory_stats()["num_ooms"]
        with cap_gpu_memory(), context:
            result, table = time_stancelab(workload, f"stancelab, {name}")
        result["out_of_memory_errors"] = torch.cuda.memory_stats()["num_ooms"] - initial_error_count
        results.append(result | check_replies(workload, table))
    assert results[-1]["out_of_memory_errors"], "No out-of-memory error was forced."
    return results


def create_workload(name: str, directory: Path, small: bool) -> Workload:
    """Return the workload `"qwen"`, a rationale and a caption for each post, or `"mistral"`, a summary."""
    if name == "qwen":
        llm, tasks, post_count = build_qwen(directory, small), ("rationale", "caption"), 96
    else:
        llm, tasks, post_count = build_mistral(directory, small), ("summary",), 1024
    post_count, max_tokens = (6, 6) if small else (post_count, 128)
    # Mistral's posts need no images, so they are created with small ones.
    posts = create_posts(directory / name, post_count + WARM_UP_POST_COUNT, small or name == "mistral")
    posts = posts[["id", "text", "target", *(["image"] if name == "qwen" else [])]]
    return Workload(name, llm, tasks, posts[:post_count], posts[post_count:], max_tokens, (post_count // 2, post_count))


def run_generation_benchmark(directory: Path, small: bool) -> list[dict[str, Any]]:
    """Return a result for each run. `small` shrinks the models and the data to suit a CPU."""
    results = []
    for name in ("qwen", "mistral"):
        workload = create_workload(name, directory, small)
        results += time_workload(workload)
        if name == "qwen" and get_device().type == "cuda" and not small:
            results += time_under_memory_cap(workload)
        del workload
    return results
