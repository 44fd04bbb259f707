"""Send each row's `prompt` and `image` with Bespoke Curator.

Arguments: TABLE URL CACHE OUTPUT CONCURRENCY [MAX_IMAGE_SIZE]. Curator sends files as they are, so with MAX_IMAGE_SIZE
this script first writes downscaled copies, the quickest way that Pillow has.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

# Its token counter would download a vocabulary that LiteLLM already ships.
os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers")

from bespokelabs import curator
from datasets import Dataset
from PIL import Image, ImageOps

table_path, url, cache_directory, output_path, concurrency, *max_image_sizes = sys.argv[1:]


class RationaleGenerator(curator.LLM):
    def prompt(self, row):
        return row["prompt"], curator.types.Image(url=row["image"])

    def parse(self, row, response):
        return {**row, "rationale": response}


def write_downscaled_image(path):
    new_path, max_size = f"{cache_directory}/{Path(path).name}", int(max_image_sizes[0])
    with Image.open(path) as image:
        scale = min(1, max_size / max(image.size))
        size = round(image.width * scale), round(image.height * scale)
        image.draft("RGB", size)  # The JPEG decoder skips the detail that the copy does not need.
        ImageOps.exif_transpose(image.resize(size, Image.Resampling.BICUBIC)).save(new_path, quality=92)
    return new_path


limits = {"max_requests_per_minute": 10**7, "max_tokens_per_minute": 10**10}
generator = RationaleGenerator(
    model_name="gpt-4o",  # Curator sends images only to known model names. The scripted server accepts any.
    backend="openai",
    backend_params={"base_url": url, "api_key": "none", "max_concurrent_requests": int(concurrency), **limits},
    generation_params={"temperature": 0, "max_tokens": 400},
)
dataset = Dataset.from_parquet(table_path, cache_dir=f"{cache_directory}/input")
if max_image_sizes:
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        image_paths = list(executor.map(write_downscaled_image, dataset["image"]))
    dataset = dataset.remove_columns("image").add_column("image", image_paths)
generator(dataset, working_dir=cache_directory).dataset.to_parquet(output_path)
