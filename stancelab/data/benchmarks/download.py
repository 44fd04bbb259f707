"""Download a benchmark's archive once, into the user's cache directory."""

import http.client
import logging
import re
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path

from stancelab.utils.errors import StancelabError
from stancelab.utils.files import get_user_cache_directory
from stancelab.utils.progress import track_progress

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60


def _extract_archive(url: str, member_pattern: re.Pattern[str], file_count: int, output_directory: Path) -> None:
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        tarfile.open(fileobj=response, mode="r|gz") as archive,
        track_progress("Downloading", file_count) as advance,
    ):
        for member in archive:
            path = member.name.partition("/")[2]
            if member.isfile() and member_pattern.fullmatch(path):
                archive.extract(member.replace(name=path), output_directory, filter="data")
                advance(1)


def download_benchmark(
    name: str, url: str, member_pattern: re.Pattern[str], file_count: int, is_valid: Callable[[Path], bool]
) -> Path:
    """Download and extract a benchmark, unless it is in the cache directory already.

    Args:
        name: The benchmark's name, which is also that of its directory.
        url: The URL of a `.tar.gz` archive with one top-level directory.
        member_pattern: The paths to extract, relative to that directory.
        file_count: The expected number of those files, for the progress bar.
        is_valid: A check of the extracted files. The directory is created only if they pass.

    Returns:
        The benchmark's directory.
    """
    directory = get_user_cache_directory() / name
    if directory.is_dir():
        return directory
    logger.info(f"Downloading {url} into {directory}, once.")
    hint = f"Download it on a machine that is online, extract it, and pass its directory, as in {name}:DIR."
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / name
        try:
            _extract_archive(url, member_pattern, file_count, staging_directory)
        except (OSError, tarfile.TarError, http.client.HTTPException, zlib.error) as error:
            raise StancelabError(f"Cannot download {url}: {error}. {hint}") from None
        if not staging_directory.is_dir() or not is_valid(staging_directory):
            raise StancelabError(f"{url} does not contain the expected copy of {name}. {hint}")
        if not directory.is_dir():  # A concurrent process may have created it.
            staging_directory.rename(directory)
    return directory
