"""Synthetic posts of realistic sizes, and a timer that also samples the GPU."""

import gc
import io
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

WORDS = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", "bdfgklmnprst", "aeiou")]
LABELS = ["against", "favor", "none"]
TARGETS = ["abortion", "atheism", "climate change", "feminism", "taxes"]
SPLIT_SIZES = {"train": 2620, "dev": 294, "test": 1249}
WORD_COUNTS = {"text": (29, 7), "rationale": (35, 8), "summary": (40, 8), "caption": (40, 8)}
"""Mean and deviation. The splits, texts and rationales have the sizes of TweetEval stance with GPT-3.5."""
SCENE_COUNT = 128


def _encode_scene(index: int, size: tuple[int, int]) -> bytes:
    """Return a JPEG with smooth regions and noise, which has about the file size of a video frame."""
    rng = np.random.default_rng(index)
    background = Image.fromarray(rng.integers(0, 256, (36, 64, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pixels = np.asarray(background) + rng.integers(-6, 7, (*size[::-1], 3), np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def _write_images(directory: Path, count: int, size: tuple[int, int]) -> list[str]:
    """Write `count` JPEG files. A comment makes each file's bytes distinct, so every file must be decoded."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(count)]
    if not paths[-1].exists():
        with ThreadPoolExecutor() as executor:
            scenes = list(executor.map(_encode_scene, range(min(count, SCENE_COUNT)), itertools.repeat(size)))
        for index, (path, scene) in enumerate(zip(paths, itertools.cycle(scenes))):
            path.write_bytes(scene[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % index + scene[2:])
    return list(map(str, paths))


def create_posts(directory: Path, count: int, small: bool = False) -> pd.DataFrame:
    """Return `count` posts of random words, each with its own 1280x720 JPEG (160x90 if `small`)."""
    rng = np.random.default_rng(0)
    words = np.array(WORDS, object)
    columns = {
        name: [" ".join(rng.choice(words, length)) for length in rng.normal(*moments, count).clip(5).astype(int)]
        for name, moments in WORD_COUNTS.items()
    }
    splits = np.repeat(list(SPLIT_SIZES), list(SPLIT_SIZES.values()))
    return pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(count)],
            **columns,
            "target": rng.choice(TARGETS, count),
            "label": rng.choice(LABELS, count),
            "split": splits[np.arange(count) * len(splits) // count],
            "image": _write_images(directory / "images", count, (160, 90) if small else (1280, 720)),
        }
    )


def exclude_cudnn_attention() -> AbstractContextManager[Any]:
    """Return a context in which attention avoids cuDNN, which compiles a kernel for every new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def measure(name: str) -> Iterator[dict[str, Any]]:
    """Yield a result. On exit, add `seconds` and, on a GPU, its mean utilization and peak memory, and print it."""
    result: dict[str, Any] = {"name": name}
    utilizations: list[int] = []
    is_finished = threading.Event()

    def sample_utilization() -> None:
        while not is_finished.wait(0.2):
            utilizations.append(torch.cuda.utilization())

    gc.collect()
    if has_gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        threading.Thread(target=sample_utilization, daemon=True).start()
    start_time = time.perf_counter()
    try:
        yield result
        if has_gpu:
            torch.cuda.synchronize()
    finally:
        is_finished.set()
    result["seconds"] = round(time.perf_counter() - start_time, 2)
    if has_gpu:
        result["gpu_percent"] = round(np.mean(utilizations or 0))
        result["gpu_gigabytes"] = round(torch.cuda.max_memory_reserved() / 1e9, 1)
    print(result, flush=True)
