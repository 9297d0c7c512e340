"""Images in a tool's result: how they are recorded, and how they are read back."""

from covey.types.messages import File
from covey.types.values import Json

_KEYS = {"name", "media_type", "base64"}


def with_images_encoded(result: object) -> object:
    """`result` with a JSON form for each image, whether it is an image or a list with images."""
    if isinstance(result, list | tuple) and any(isinstance(part, File) for part in result):
        return [_encoded(part) for part in result]
    return _encoded(result)


def split_images(result: Json) -> tuple[list[Json], tuple[File, ...]]:
    """The other parts of a recorded result, and its images."""
    parts = result if isinstance(result, list) else [result]
    images = [_image(part) for part in parts]
    rest = [part for part, image in zip(parts, images, strict=True) if image is None]
    return rest, tuple(filter(None, images))


def _encoded(part: object) -> object:
    return part.to_json() if isinstance(part, File) and part.is_image else part


def _image(part: Json) -> File | None:
    if not (isinstance(part, dict) and part.keys() == _KEYS):
        return None
    try:
        # The type comes from the bytes, since a provider refuses the whole request for a wrong one.
        file = File.from_json(part | {"media_type": ""})
    except (ValueError, TypeError):
        return None
    return file if file.is_image else None
