"""Image files, from their headers to their pixels, within the stated limits."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from reprefix.errors import InvalidInputError, UnsupportedError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS, MAX_SIDE = 64_000_000, 16_384
_LIMITS = f"an image may have {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class Picture:
    """A file whose header was read. Its pixels are decoded only if the cache lacks its tokens."""

    number: int  # its place in the request, from 1
    file: bytes
    width: int  # upright
    height: int
    orientation: int

    @classmethod
    def of(cls, number: int, file: bytes) -> "Picture":
        with _opened(number, file) as image:
            width, height = image.size
            if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
                raise InvalidInputError(f"image {number} is {width:,} by {height:,}: {_LIMITS}")
            # PNG's own getexif would decode the pixels.
            tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        orientation = next((known for known in _TURNS if known == tag), 1)
        return cls(number, file, *((height, width) if orientation > 4 else (width, height)), orientation)

    def decode(self) -> Image.Image:
        """The first frame, upright and in RGB."""
        with _opened(self.number, self.file) as image:
            flat = _flattened(image)
        return flat.transpose(_TURNS[self.orientation]) if self.orientation in _TURNS else flat


def file_of(image: Any) -> Any:
    """The bytes of a path or a Pillow image. Anything else is left as it is."""
    if isinstance(image, Image.Image):
        flat, file = _flattened(ImageOps.exif_transpose(image)), BytesIO()
        flat.save(file, "PNG", compress_level=0, icc_profile=None)
        return file.getvalue()
    try:
        return Path(image).expanduser().read_bytes() if isinstance(image, str | Path) else image
    except OSError as error:
        raise InvalidInputError(f"cannot read the image {str(image)[:200]!r}: {error.strerror}") from error


def _flattened(image: Image.Image) -> Image.Image:
    """Some releases of Transformers would drop the transparency, which hides black text."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(number: int, file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(file), formats=FORMATS) as image:
            yield image
    except InvalidInputError:
        raise
    except UnidentifiedImageError as error:
        raise UnsupportedError(f"image {number} is not a PNG, JPEG, WebP or GIF file") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidInputError(f"image {number} is too large: {_LIMITS}") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise InvalidInputError(f"image {number} is damaged: {error}") from error
