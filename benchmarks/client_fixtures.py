"""Write the tables and the images of the client benchmark, from the real video frames of MultiClimate."""

import random
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import pandas as pd
from PIL import Image

import stancelab
from stancelab.reasoning.registry import TASKS

MEGAPIXEL_RANGE = (1, 12)
ASPECT_RATIOS = (4 / 3, 3 / 4, 3 / 2, 16 / 9)
PHOTOGRAPH_QUALITY = 92
TILE_SIZE = (448, 240)
TILE_COUNT = 1000

type ImageWriter = Callable[[list[str], int, Path], None]
"""Writes an image to a path, from the paths of the frames and the post's index."""


@cache
def _load_tile(path: str) -> Image.Image:
    with Image.open(path) as frame:
        return frame.convert("RGB")


def write_photograph(frame_paths: list[str], index: int, path: Path) -> None:
    """Write a random mosaic of unscaled frames. An enlarged frame would be smoother, and quicker to decode."""
    rng = random.Random(index)
    pixel_count, aspect_ratio = rng.uniform(*MEGAPIXEL_RANGE) * 1e6, rng.choice(ASPECT_RATIOS)
    image = Image.new("RGB", (round((pixel_count * aspect_ratio) ** 0.5), round((pixel_count / aspect_ratio) ** 0.5)))
    tile_paths = frame_paths[:: len(frame_paths) // TILE_COUNT or 1]
    # A random origin keeps the frames' own JPEG blocks off the mosaic's.
    origins = (range(-rng.randrange(step), side, step) for side, step in zip(image.size, TILE_SIZE, strict=True))
    for origin in product(*origins):
        image.paste(_load_tile(rng.choice(tile_paths)), origin)
    image.save(path, quality=PHOTOGRAPH_QUALITY)


def write_frame_copy(frame_paths: list[str], index: int, path: Path) -> None:
    """Write a frame with a JPEG comment that makes its content distinct, so that no client can reuse any work."""
    content, comment = Path(frame_paths[index % len(frame_paths)]).read_bytes(), str(index).encode()
    path.write_bytes(content[:2] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + content[2:])


def write_fixture(data: str, directory: Path, row_count: int, write_image: ImageWriter) -> None:
    """Write distinct posts with distinct images to `directory`, unless they exist, with their rendered prompts."""
    if (directory / "prompts.parquet").exists():
        return
    rows = stancelab.load(data).rows[["text", "image", "target", "label", "split", "context"]]
    frame_paths = rows["image"].tolist()
    (directory / "images").mkdir(parents=True, exist_ok=True)
    image_paths = [directory.absolute() / "images" / f"{index}.jpg" for index in range(row_count)]
    for index, path in enumerate(image_paths):
        write_image(frame_paths, index, path)
    table = pd.concat([rows] * (row_count // len(rows) + 1), ignore_index=True).head(row_count)
    ids = table.index.astype(str)
    table = table.assign(id=ids, text=table["text"] + " #" + ids, image=list(map(str, image_paths)))
    posts = stancelab.load(table.assign(image=""), codebook="multiclimate")
    prompts = [request.prompt for (request,) in TASKS["rationale"].create_requests(posts, stancelab.LLM(name="vllm:m"))]
    table.to_parquet(directory / "posts.parquet")
    table[["id", "image"]].assign(prompt=prompts).to_parquet(directory / "prompts.parquet")
