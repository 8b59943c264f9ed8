"""A request's pictures, decoded within limits. Nothing is ever fetched."""

import base64
from collections.abc import Collection
from dataclasses import dataclass
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from schemas.chat import ImageDetail
from schemas.errors import InvalidRequestError, TooLargeError, first_line, require_at_most
from schemas.images import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGES, MAX_PIXELS

# Pillow has many more readers, and some of them start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LOW_DETAIL = (512, 512)


@dataclass(frozen=True)
class Picture:
    base64: str
    param: str
    detail: ImageDetail = "auto"

    @classmethod
    def from_url(cls, url: str, param: str, detail: ImageDetail = "auto") -> Picture:
        header, _, data = url.partition(",")
        if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
            message = f"`{param}` must be a base64 data URL: this server fetches no images."
            raise InvalidRequestError(message, param=param)
        return cls(data, param, detail)


def refuse_pictures(pictures: Collection[Picture]) -> None:
    for picture in pictures:
        message = f"`{picture.param}` is an image, and this model takes only text."
        raise InvalidRequestError(message, param=picture.param)


def check_count(pictures: Collection[object], param: str) -> None:
    require_at_most(MAX_IMAGES, len(pictures), "images", param)


def decode(picture: Picture) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Slow: call it off the event loop."""
    param = picture.param
    try:
        data = base64.b64decode("".join(picture.base64.split()), validate=True)
        require_at_most(MAX_IMAGE_BYTES, len(data), f"bytes in `{param}`", param)
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            _check_size(image.width, image.height, param)
            if picture.detail == "low":
                image.thumbnail(_LOW_DETAIL)
            return _opaque(ImageOps.exif_transpose(image))
    except InvalidRequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        message = f"`{param}` has many times the limit of {MAX_PIXELS} pixels."
        raise TooLargeError(message, param=param) from error
    except UnidentifiedImageError as error:
        message = f"`{param}` is not a PNG, JPEG, WebP or GIF image."
        raise InvalidRequestError(message, param=param) from error
    except Exception as error:  # A damaged file can make a decoder raise anything.
        message = f"`{param}` can't be read as a base64 image: {first_line(error)}"
        raise InvalidRequestError(message, param=param) from error


def _check_size(width: int, height: int, param: str) -> None:
    require_at_most(MAX_PIXELS, width * height, f"pixels in `{param}`", param)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequestError(
            f"`{param}` is {width} by {height} pixels, but its aspect ratio may be at most "
            f"{MAX_ASPECT_RATIO}.",
            param=param,
        )


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip it to white instead of scaling it.
        image = image.point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
