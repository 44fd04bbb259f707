"""Decode image files. LLMs and encoders get their images from here alone."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL import ImageFile as PillowImageFile

from stancelab.data.digest_index import look_up_digests
from stancelab.utils.files import compute_file_digest
from stancelab.utils.parallel import map_ahead
from stancelab.utils.progress import track_progress

MAX_PIXELS = 120_000_000
DEFAULT_MAX_SIZE = 1024
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
UNREADABLE = "unreadable"
"""The digest of a file that cannot be read."""
_PATHS_PER_TASK = 64
_JPEG_END = b"\xff\xd9"
_DECODER_BLOCK_BYTES = 1 << 20

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class ImageFile(NamedTuple):
    path: str
    digest: str


class ImageError(Exception):
    """An image file cannot be decoded. The message gives the cause."""


def is_url(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://", "ftp://", "data:"))


def _open_image(path: str) -> PillowImageFile.ImageFile:
    if is_url(path):
        raise ImageError("it is a URL; download it and give the file's path")
    image = Image.open(path, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    image.decodermaxblock = _DECODER_BLOCK_BYTES  # A decoding thread acquires the GIL between blocks.
    return image


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        values = np.asarray(image)
        grey = values >> 8 if image.mode[0] == "I" else values * 255 if values.max() <= 1 else values
        grey = np.where(values == image.info.get("transparency"), 255, grey)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _copy_without_metadata(image: Image.Image) -> Image.Image:
    image = image.copy()
    image.info = {}
    return image


@contextmanager
def _read_image(path: str) -> Iterator[PillowImageFile.ImageFile]:
    """Open an image, and raise an `ImageError` for any failure to read it within the block."""
    try:
        with _open_image(path) as image:
            yield image
    except FileNotFoundError:
        raise ImageError("no such file") from None
    except UnidentifiedImageError:
        raise ImageError(f"not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image") from None
    except Image.DecompressionBombError:
        raise ImageError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(f"it cannot be decoded ({error})") from None


def decode_image(path: str, min_size: int) -> Image.Image:
    """Return the image upright, on a white background, in 8-bit RGB and without metadata.

    A JPEG is decoded at a reduced scale if both of its sides remain at least `min_size` pixels long.
    """
    with _read_image(path) as image:
        image.draft(None, (min_size, min_size))
        return _copy_without_metadata(_convert_to_upright_rgb(image))


def _fit_size(size: tuple[int, int], max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def downscale_image(image: Image.Image, max_size: int) -> Image.Image:
    """Return the image with neither side longer than `max_size` pixels."""
    if max(image.size) <= max_size:
        return image
    return image.resize(_fit_size(image.size, max_size), Image.Resampling.LANCZOS, reducing_gap=2)


def load_image(path: str, max_size: int = DEFAULT_MAX_SIZE) -> Image.Image:
    """Decode an image, and downscale it so that neither side is longer than `max_size` pixels."""
    return downscale_image(decode_image(path, max_size), max_size)


def _read_plain_jpeg(image: Image.Image, path: str) -> bytes | None:
    """Return the bytes of an RGB JPEG that has no metadata but comments, without them. It needs no decoding."""
    segments = [(name, payload) for name, payload in getattr(image, "applist", []) if name not in ("APP0", "APP14")]
    if image.format != "JPEG" or image.mode != "RGB" or any(name != "COM" for name, _ in segments):
        return None
    content = Path(path).read_bytes()
    for _, comment in segments:
        content = content.replace(b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment, b"", 1)
    return content if content.endswith(_JPEG_END) else None


def _downscale_quickly(image: Image.Image, max_size: int) -> Image.Image:
    """Return what `load_image` does, up to rounding, in a third of the time. Stored features depend on its rounding."""
    import pic_scale

    image.draft(None, size := _fit_size(image.size, max_size))
    stored_size, image = image.size, _convert_to_upright_rgb(image)
    size = size if image.size == stored_size else (size[1], size[0])
    if size == image.size:
        return _copy_without_metadata(image)
    return cast(Image.Image, pic_scale.resize(image, size, pic_scale.Resampling.BICUBIC))


def encode_jpeg_url(image: Image.Image | bytes, quality: int = 92) -> str:
    """Return a data URL of an image, or of the bytes of a JPEG."""
    if isinstance(image, Image.Image):
        image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        image = buffer.getvalue()
    return "data:image/jpeg;base64," + base64.b64encode(image).decode()


def load_data_url(path: str, max_size: int, quality: int = 92) -> str:
    """Return an image file as a JPEG data URL that contains none of the file's metadata."""
    with _read_image(path) as image:
        content = _read_plain_jpeg(image, path) if max(image.size) <= max_size else None
        return encode_jpeg_url(content or _downscale_quickly(image, max_size), quality)


def map_paths[T](title: str, function: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
    """Apply `function` to each distinct, non-empty path in threads, and report progress as `title`."""
    distinct_paths = [path for path in dict.fromkeys(paths) if path]
    chunks = batched(distinct_paths, _PATHS_PER_TASK)  # noqa: B911
    results: dict[str, T] = {}
    with track_progress(title, len(distinct_paths)) as advance:
        for chunk_results in map_ahead(lambda chunk: {path: function(path) for path in chunk}, chunks, lookahead=64):
            results |= chunk_results
            advance(len(chunk_results))
    return results


def _compute_image_digest(path: str) -> str:
    try:
        return compute_file_digest(path) if os.path.isfile(path) else UNREADABLE  # noqa: PTH113 (pathlib is slow)
    except OSError, ValueError:
        return UNREADABLE


def compute_image_digests(paths: Iterable[str]) -> dict[str, str]:
    """Return the digest of each file's content, or `UNREADABLE`, for which `find_image_errors` gives the cause."""
    distinct_paths = list(filter(None, dict.fromkeys(paths)))
    return look_up_digests(distinct_paths, partial(map_paths, "Reading images", _compute_image_digest), UNREADABLE)


def _is_complete_jpeg(image: PillowImageFile.ImageFile) -> bool:
    """Return whether `image` is a JPEG file that ends with its end marker, which a truncated file lacks."""
    if image.format != "JPEG" or image.fp is None:
        return False
    image.fp.seek(-len(_JPEG_END), os.SEEK_END)
    return image.fp.read() == _JPEG_END


def _find_image_error(path: str, skip_complete_jpegs: bool) -> str:
    try:
        with _read_image(path) as image:
            if not (skip_complete_jpegs and _is_complete_jpeg(image)):
                image.draft(None, (1, 1))
                _convert_to_upright_rgb(image)
    except ImageError as error:
        return str(error)
    return ""


def find_image_errors(paths: Iterable[str], *, skip_complete_jpegs: bool = False) -> dict[str, str]:
    """Return the cause of the error for each image that cannot be decoded completely.

    With `skip_complete_jpegs`, a JPEG that has a valid header and end is not decoded. Such a file rarely fails, so
    this suits a caller for which a later failure costs only one row.
    """
    causes = map_paths("Checking images", partial(_find_image_error, skip_complete_jpegs=skip_complete_jpegs), paths)
    return {path: cause for path, cause in causes.items() if cause}
