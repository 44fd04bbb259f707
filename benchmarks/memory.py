"""Measure the peak memory of `train`: with full-size encoders on the longest inputs, and against the image count.

python -m benchmarks.memory multiclimate:DIR
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import transformers

import stancelab
from benchmarks.common import STANCELAB_COMMAND, create_parser, measure_command, write_results
from tests import tiny

COLUMNS = ["id", "text", "image", "target", "label", "split"]
MODEL_COLUMNS = {"tmpt": "rationale", "dime": "rationale", "jtmo": "summary,caption", "auto": "rationale"}
IMAGE_COUNTS = (3000, 1000, 300)


def measure_peak_mb(table: pd.DataFrame, model: str, use: str, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(table_path := f"{directory}/posts.csv", index=False)
        options = [f"--model={model}", f"--use={use}", f"--runs={directory}/runs", f"--cache={directory}/cache"]
        options += [f"--set={name}={value}" for name, value in {"epochs": 2, "batch_size": 16, **settings}.items()]
        return measure_command([*STANCELAB_COMMAND, "train", table_path, *options]).peak_mb


def create_tiny_encoders(directory: Path) -> dict[str, str]:
    """Create a tiny BERT, and a tiny ViT that reads images at the full resolution."""
    transformers.ViTModel(transformers.ViTConfig(**tiny.SIZE)).save_pretrained(directory / "vit")
    transformers.ViTImageProcessorPil().save_pretrained(directory / "vit")
    return {"text_encoder": tiny.TinyEncoders(directory)("bert"), "image_encoder": str(directory / "vit")}


def main() -> None:
    data = create_parser(__doc__).parse_args().data
    long_posts = stancelab.load(data, limit=22).rows[COLUMNS]
    long_text = long_posts["id"] + " and so on" * 100
    long_posts = long_posts.assign(rationale=long_text, summary=long_text, caption=long_text)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as executor:
        by_model = {
            model: executor.submit(measure_peak_mb, long_posts, model, use) for model, use in MODEL_COLUMNS.items()
        }
        encoders = create_tiny_encoders(Path(directory))
        tables = (stancelab.load(data, limit=count).rows[COLUMNS] for count in IMAGE_COUNTS)
        by_image_count = {
            len(table): executor.submit(measure_peak_mb, table, "tmpt", "none", **encoders, epochs=1)
            for table in tables
        }
    results = {
        "full_size_mb": {model: future.result() for model, future in by_model.items()},
        "thin_towers_mb_by_images": {count: future.result() for count, future in by_image_count.items()},
    }
    write_results("memory", results)


if __name__ == "__main__":
    main()
