"""The table of posts: readers and writers, images, codebooks, generated columns, splits and benchmarks."""

from stancelab.data.codebook import Codebook
from stancelab.data.loading import Data, DataOptions, load
from stancelab.data.posts import Posts

__all__ = ["Codebook", "Data", "DataOptions", "Posts", "load"]
