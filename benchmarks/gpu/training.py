"""Stage 2 beside the baseline script. Every time is of a whole call from a cold cache, with loading and saving."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import stancelab
from benchmarks.gpu import baseline
from benchmarks.gpu.encoders import create_encoder
from benchmarks.gpu.fixtures import SPLIT_SIZES, create_posts, measure
from stancelab.data.images import ImageFile
from stancelab.fusion.inputs.pixels import PixelLoader

ABLATION_SEEDS = (1, 2, 3, 4, 5)
MEMORY_LIMIT_BYTES = 24e9
MAX_PROBABILITY_DIFFERENCE = 0.03
COLUMNS = {"tmpt": "rationale", "concat": "rationale", "dime": "rationale", "jtmo": None, "auto": "rationale"}


class TrainingBenchmark:
    """Each public method returns the measurements of one part."""

    def __init__(self, directory: Path, small: bool) -> None:
        self.directory, self.small = directory, small
        self.corpus = create_posts(directory, 200 if small else 20_000, small)
        self.posts = create_posts(directory, 96 if small else sum(SPLIT_SIZES.values()), small)
        self.encoders = [create_encoder(directory, name, small) for name in ("bert", "vit")]
        self.runs: dict[str, stancelab.Run] = {}
        self.baseline_weights = directory / "baseline.safetensors"
        # Imports and the libraries' initialization are not counted for either side.
        sample = self.posts[:: len(self.posts) // 48]
        stancelab.train(sample, "tmpt", **self._get_options("tmpt"))
        baseline.train_baseline(self._create_baseline("tmpt"), sample, self.baseline_weights)

    def _create_directories(self) -> dict[str, Path]:
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        return {"cache": directory / "cache", "runs": directory / "runs"}

    def _get_options(self, model: str, **settings: Any) -> dict[str, Any]:
        if model == "auto":
            names = {"text_encoder": "deberta", "sentence_encoder": "t5", "image_encoder": "siglip"}
            defaults = {role: create_encoder(self.directory, name, self.small) for role, name in names.items()}
        else:
            defaults = dict(zip(("text_encoder", "image_encoder"), self.encoders, strict=True))
            defaults |= {"batch_size": baseline.BATCH_SIZE, "epochs": baseline.EPOCH_COUNT}
        return {"use": COLUMNS[model], "settings": defaults | settings, **self._create_directories()}

    def _create_baseline(self, model: str) -> baseline.BaselineModel:
        return baseline.BaselineModel(*self.encoders, has_prompts=model == "tmpt")

    def time_decoding(self) -> list[dict[str, Any]]:
        loader = PixelLoader(transformers.ViTImageProcessorPil(), self.directory)
        decoders = {"baseline": baseline.decode_directly, "stancelab": lambda path: loader.decode(ImageFile(path, ""))}
        paths, results = self.posts["image"][:200], []
        for name, decode in decoders.items():
            start_time = time.thread_time()
            for path in paths:
                decode(path)
            results.append({"name": f"decode: {name}", "seconds": (time.thread_time() - start_time) / len(paths)})
        return results

    def time_model(self, model: str, name: str = "stancelab") -> list[dict[str, Any]]:
        options = self._get_options(model)
        with measure(f"train {model}: {name}") as result:
            self.runs[model] = stancelab.train(self.posts, model, **options)
            result["epoch_seconds"] = [round(epoch.seconds, 2) for epoch in self.runs[model].system.units[0].history]
        return [result]

    def time_baseline(self, model: str) -> list[dict[str, Any]]:
        with measure(f"train {model}: baseline") as result:
            baseline.train_baseline(self._create_baseline(model), self.posts, self.directory / f"{model}.safetensors")
        return [result]

    def time_ablation(self) -> list[dict[str, Any]]:
        with measure("ablate: stancelab") as result:
            stancelab.ablate(self.posts, "tmpt", seeds=ABLATION_SEEDS, **self._get_options("tmpt"))
        return [result]

    def time_baseline_ablation(self) -> list[dict[str, Any]]:
        with measure("ablate: baseline") as result:
            for has_rationales in (True, False) * len(ABLATION_SEEDS):
                baseline.train_baseline(
                    self._create_baseline("tmpt"), self.posts, self.baseline_weights, has_rationales
                )
        return [result]

    def time_prediction(self) -> list[dict[str, Any]]:
        """Requires `time_model("tmpt")`."""
        with measure("predict: stancelab") as result:
            stancelab.predict(self.runs["tmpt"], self.corpus, cache=self._create_directories()["cache"])
        with measure("predict: baseline") as baseline_result:
            baseline.predict_baseline(self._create_baseline("tmpt"), self.corpus, self.baseline_weights)
        return [result, baseline_result]

    def check_against_cpu(self) -> list[dict[str, Any]]:
        """Compare the probabilities of every run so far with those that the CPU computes in float32."""
        results = []
        for model, run in self.runs.items():
            sample = self.posts[-8:]
            probabilities = stancelab.predict(run, sample, cache=self._create_directories()["cache"]).table
            with _use_cpu_in_float32():
                expected = stancelab.predict(run, sample, cache=self._create_directories()["cache"]).table
            difference = float((probabilities.filter(like="p_") - expected.filter(like="p_")).abs().max(axis=None))
            is_passed = difference < MAX_PROBABILITY_DIFFERENCE
            results.append({"name": f"{model} against the CPU", "max_difference": difference, "passed": is_passed})
        return results

    def check_memory_recovery(self) -> list[dict[str, Any]]:
        """Train under a 24 GB limit, with a batch of a tuned ViT that needs more than that. Requires a GPU."""
        options = self._get_options("concat", batch_size=512, epochs=1, tune_image=True, max_tokens=16)
        torch.cuda.set_per_process_memory_fraction(MEMORY_LIMIT_BYTES / torch.cuda.mem_get_info()[1])
        error_count = torch.cuda.memory_stats()["num_ooms"]
        try:
            with measure("train under a 24 GB limit") as result:
                stancelab.train(self.posts[::2], "concat", **options)
                result["out_of_memory_errors"] = torch.cuda.memory_stats()["num_ooms"] - error_count
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return [result | {"passed": result["out_of_memory_errors"] > 0}]


@contextmanager
def _use_cpu_in_float32() -> Iterator[None]:
    with patch("torch.cuda.is_available", return_value=False), patch("torch.cpu.get_capabilities", return_value={}):
        yield
