"""Time `hf:` against transformers' batched `generate`, on the same requests about real posts.

    python -m benchmarks.local_llm multiclimate:DIR

SmolVLM writes a rationale, a summary and a caption. SmolLM2 reads no images, so it writes the first two. Both programs
decode greedily in float32, with one tile for an image and the tasks' default limits. Neither time includes loading the
model or any follow-up request. `generate` gets left-padded batches of one task, sorted by length, at each batch size.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import torch
import transformers

import stancelab
from benchmarks.common import create_parser, write_results
from stancelab.backend.device import get_device
from stancelab.cache import Cache
from stancelab.data import Posts
from stancelab.data.images import load_image
from stancelab.llm.engines.hf.model import ChatModel
from stancelab.llm.engines.hf.responder import process_requests
from stancelab.llm.engines.hf.settings import HFSettings
from stancelab.llm.messages import Request
from stancelab.llm.runner import CachedJob
from stancelab.reasoning.registry import TASKS

type Texts = dict[Request, str]


class Workload(NamedTuple):
    model: str
    task_names: tuple[str, ...]
    post_count: int
    batch_sizes: tuple[int, ...]

    @property
    def has_images(self) -> bool:
        return "caption" in self.task_names


WORKLOADS = {
    "smolvlm": Workload("HuggingFaceTB/SmolVLM-256M-Instruct", ("rationale", "summary", "caption"), 12, (4, 12)),
    "smollm2": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", ("rationale", "summary"), 24, (8, 24)),
}


def select_posts(data: str, count: int) -> Posts:
    """Return dev posts with distinct texts, evenly spaced."""
    posts = stancelab.load(data, split="dev")
    rows = posts.rows.drop_duplicates("text")
    return replace(posts, rows=rows[:: len(rows) // count][:count])


def create_requests(workload: Workload, posts: Posts, llm: HFSettings) -> list[list[Request]]:
    """Return the distinct requests of each task. Posts with the same context share a summary."""
    tasks = [TASKS[name] for name in workload.task_names]
    tasks = [replace(task, uses_image=task.uses_image and workload.has_images) for task in tasks]
    return [list(dict.fromkeys(request for (request,) in task.create_requests(posts, llm))) for task in tasks]


def measure_call(function: Callable[[], Texts]) -> tuple[dict[str, float], Texts]:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    texts = function()
    return {"seconds": time.perf_counter() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}, texts


def time_stancelab(llm: HFSettings, requests: Sequence[Request]) -> tuple[dict[str, float], Texts]:
    with tempfile.TemporaryDirectory() as directory, Cache(directory) as cache, closing(ChatModel(llm, None)) as model:
        job = CachedJob(llm, cache)

        def run_job() -> Texts:
            keys = job.add_requests(requests)
            process_requests(model, dict(job.pending), job)
            return {
                request: job.replies[key].text
                for request, key in zip(requests, keys, strict=True)
                if key in job.replies
            }

        result, texts = measure_call(run_job)
    return result | {"prompt_tokens": job.usage.prompt_tokens, "completion_tokens": job.usage.completion_tokens}, texts


class Baseline:
    """The script that a competent user writes."""

    def __init__(self, workload: Workload) -> None:
        self.has_images = workload.has_images
        options = {"do_image_splitting": False, "backend": "pil"} if self.has_images else {}
        self.processor = transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left", **options)
        loader = transformers.AutoModelForImageTextToText if self.has_images else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(workload.model, dtype=torch.float32, use_kernels=False).to(get_device())

    def generate_texts(self, requests_by_task: Sequence[Sequence[Request]], batch_size: int) -> Texts:
        paths = list({image.path for requests in requests_by_task for request in requests for image in request.images})
        with ThreadPoolExecutor() as executor:
            images = dict(zip(paths, executor.map(load_image, paths), strict=True))
        texts: Texts = {}
        for requests in requests_by_task:
            for batch in batched(sorted(requests, key=lambda request: len(request.prompt)), batch_size, strict=False):
                texts.update(zip(batch, self._generate_batch(batch, images), strict=True))
        return texts

    def _generate_batch(self, requests: Sequence[Request], images: dict[str, Any]) -> list[str]:
        def format_content(request: Request) -> Any:
            image_parts = [{"type": "image", "image": images[image.path]} for image in request.images]
            return [*image_parts, {"type": "text", "text": request.prompt}] if self.has_images else request.prompt

        chats = [[{"role": "user", "content": format_content(request)}] for request in requests]
        padding = {"processor_kwargs": {"padding": True}} if self.has_images else {"padding": True}
        inputs = self.processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **padding
        ).to(get_device())
        token_ids = self.model.generate(**inputs, max_new_tokens=requests[0].max_tokens, do_sample=False)
        return list(self.processor.batch_decode(token_ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def time_workload(workload: Workload, data: str) -> dict[str, Any]:
    llm = HFSettings(name=f"hf:{workload.model}", dtype="float32")
    requests_by_task = create_requests(workload, select_posts(data, workload.post_count), llm)
    requests = [request for task_requests in requests_by_task for request in task_requests]
    result, texts = time_stancelab(llm, requests)
    baseline, baseline_results = Baseline(workload), {}
    for batch_size in workload.batch_sizes:
        timing, baseline_texts = measure_call(partial(baseline.generate_texts, requests_by_task, batch_size))
        identical_count = sum(texts.get(request, "").strip() == baseline_texts[request].strip() for request in requests)
        baseline_results[str(batch_size)] = timing | {"identical_replies": identical_count}
    speedups = {
        name: min(timing[name] for timing in baseline_results.values()) / result[name]
        for name in ("seconds", "cpu_seconds")
    }
    counts = {"posts": workload.post_count, "requests": len(requests)}
    return counts | {"stancelab": result, "generate_by_batch_size": baseline_results, "speedup": speedups}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--posts", type=int, help="the number of posts")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="the batch sizes of `generate`")
    args = parser.parse_args()
    results = {}
    for name in args.models:
        workload = WORKLOADS[name]
        workload = workload._replace(
            post_count=args.posts or workload.post_count, batch_sizes=args.batch_sizes or workload.batch_sizes
        )
        results[name] = time_workload(workload, args.data)
    write_results("local_llm", results)


if __name__ == "__main__":
    main()
