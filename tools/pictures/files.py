"""Pictures as small PNG files."""

from io import BytesIO
from pathlib import Path

from PIL import Image


def write_png(path: Path, png: bytes, top: int = 0) -> None:
    """With a palette, which takes a third of the bytes, and without the first `top` rows."""
    with Image.open(BytesIO(png)) as image:
        shown = image.convert("RGB").crop((0, top, *image.size))
    path.parent.mkdir(exist_ok=True)
    shown.quantize(256, Image.Quantize.FASTOCTREE).save(path, optimize=True)
