"""Pretrained text and image encoders. The output of a frozen one is cached by content."""

from stancelab.fusion.encoders.base import Encoder
from stancelab.fusion.encoders.image import ImageBranch, ImageEncoder
from stancelab.fusion.encoders.text import TextEncoder

__all__ = ["Encoder", "ImageBranch", "ImageEncoder", "TextEncoder"]
