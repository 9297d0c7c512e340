"""Makes keys and signs the links of APS delegation chains, for `Runtime.trust` to verify."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.guard.grants.aps import Delegation
from covey.guard.grants.aps_keys import KeyPair, key_pair, signature_of
from covey.guard.grants.aps_links import links_of, messages_of
from covey.types.errors import ConfigError

__all__ = ["Delegation", "KeyPair", "key_pair", "sign"]


def sign(
    link: Mapping[str, Any],
    private_key: str,
    *,
    after: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
) -> list[dict[str, Any]]:
    """Sign `link` with its delegator's key, and return the chain `after` with it added, as JSON.

    Only the form of the links is checked here. `Runtime.trust` checks that they narrow.
    """
    earlier = [after] if isinstance(after, Mapping) else after
    links = links_of([*earlier, {**link, "signature": "unsigned"}])
    *_, message = messages_of(links)
    try:
        signature = signature_of(message, private_key)
    except ValueError as error:
        raise ConfigError(f"sign: private_key {error}") from None
    links[-1] = links[-1].model_copy(update={"signature": signature})
    return [each.model_dump(exclude_none=True) for each in links]
