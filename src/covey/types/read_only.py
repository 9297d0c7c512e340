"""JSON values that refuse changes, for objects that several runs have at once."""

from typing import Any, NoReturn

from covey.types.values import Json, decode, encode


def read_only(value: Json) -> Json:
    """A copy that compares and encodes as `value` does. Copying it again makes it changeable."""
    if isinstance(value, dict):
        return _Dict({key: read_only(each) for key, each in value.items()})
    return _List(map(read_only, value)) if isinstance(value, list) else value


class ReadOnly:
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "the messages of earlier turns cannot be changed in place. "
            "Change a copy from copy.deepcopy, and pass that on."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (encode(self),)


class _Dict(ReadOnly, dict[str, Json]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = ReadOnly._refuse
    setdefault = update = ReadOnly._refuse


class _List(ReadOnly, list[Json]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = clear = pop = remove = ReadOnly._refuse
    append = extend = insert = reverse = sort = ReadOnly._refuse
