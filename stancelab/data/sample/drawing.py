"""Draw the sample's images: the target's symbol, in a decorative scene or on a placard."""

import math
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, ImageOps

IMAGE_SIZE = 384


def _draw_bicycle(canvas: ImageDraw.ImageDraw) -> None:
    for center in ((130, 210), (254, 210)):
        canvas.circle(center, 42, outline="black", width=7)
    canvas.line([(130, 210), (165, 148), (235, 148), (188, 210), (130, 210)], "black", 7)
    canvas.line([(254, 210), (228, 122), (250, 118)], "black", 7)
    canvas.line([(188, 210), (160, 132), (146, 132), (178, 132)], "black", 7)


def _draw_turbine(canvas: ImageDraw.ImageDraw) -> None:
    canvas.polygon([(188, 130), (196, 130), (202, 260), (182, 260)], "black")
    for angle in map(math.radians, (-90, 30, 150)):
        tip = 192 + 85 * math.cos(angle), 130 + 85 * math.sin(angle)
        shoulder = 192 + 28 * math.cos(angle + 0.6), 130 + 28 * math.sin(angle + 0.6)
        canvas.polygon([(192, 130), tip, shoulder], "black")


def _draw_check_mark(canvas: ImageDraw.ImageDraw, color: str) -> None:
    canvas.line([(265, 70), (295, 105), (360, 25)], color, 20, "curve")


def _draw_prohibition_sign(canvas: ImageDraw.ImageDraw, color: str) -> None:
    canvas.circle((192, 155), 130, outline=color, width=18)
    canvas.line([(104, 67), (280, 243)], color, 18)


class Placard(NamedTuple):
    color: str
    draw_mark: Callable[[ImageDraw.ImageDraw, str], None] | None = None


SYMBOLS = {"cycle lanes": _draw_bicycle, "wind farms": _draw_turbine}
SKY_COLORS = {"day": "#bae6fd", "dusk": "#fdba74"}
PLACARDS = {
    **dict.fromkeys(("yes", "more"), Placard("#15803d", _draw_check_mark)),
    **dict.fromkeys(("no", "stop"), Placard("#dc2626", _draw_prohibition_sign)),
    "notice": Placard("#475569"),
}


def draw_picture(target: str, picture: str, is_mirrored: bool = False) -> Image.Image:
    """Draw the symbol of `target`. `picture` is a key of `SKY_COLORS` for a scene, or a placard's word."""
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), SKY_COLORS.get(picture, "white"))
    canvas = ImageDraw.Draw(image)
    if picture in SKY_COLORS:
        canvas.circle((320, 60), 30, "#fde047")
        canvas.rectangle((0, 252, IMAGE_SIZE, IMAGE_SIZE), "#a3b18a")
    SYMBOLS[target](canvas)
    if is_mirrored:
        image.paste(ImageOps.mirror(image))
    if picture in SKY_COLORS:
        return image
    placard = PLACARDS[picture]
    if placard.draw_mark:
        placard.draw_mark(canvas, placard.color)
    canvas.rectangle((0, 300, IMAGE_SIZE, IMAGE_SIZE), placard.color)
    canvas.text((IMAGE_SIZE / 2, 342), picture.upper(), "white", ImageFont.load_default(60), "mm")
    return image
