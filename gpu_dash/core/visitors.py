"""Tells callers apart for one UTC day, by a keyed hash from which no address can be recovered.

The key is random, exists only in this process's memory, and is dropped when the day ends. Without it, trying
every address does not show which one gave a hash.
"""

from __future__ import annotations

import hashlib
import os
import socket
import time
from typing import NamedTuple

from . import environment
from .clock import DAY_S

_HASH_BYTES = 6
_MAX_PROXIES = 10
_IPV6_NETWORK_BYTES = 8
"""An IPv6 device changes the second half of its address often, so only the first half identifies it."""
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_INTERNAL_PREFIXES = {
    4: (
        *(bytes([10]), bytes([127]), bytes([169, 254]), bytes([192, 168])),
        *(bytes([172, second]) for second in range(16, 32)),
        *(bytes([100, second]) for second in range(64, 128)),
    ),
    16: (bytes(15) + b"\x01", b"\xfc", b"\xfd", b"\xfe\x80"),
}
"""The first bytes of loopback, private, link-local and shared addresses, by the length of the address."""

_keys: dict[int, bytes] = {}
"""The key of the current day, by the day's number."""


class Caller(NamedTuple):
    """What an HTTP request says about who sent it."""

    peer: str | None
    """The address at the other end of the connection. Behind a proxy, it is the proxy's."""
    forwarded_for: str = ""
    """The `X-Forwarded-For` header, to which each proxy adds the address that connected to it."""
    username: str | None = None
    """The user who signed in through the app's `launch(auth=…)`."""


def visitor_hash(caller: Caller) -> str | None:
    """Return 12 hex digits that stand for the caller today, or `None` if nothing identifies the caller."""
    if caller.username:
        identity = b"user " + caller.username.encode(errors="backslashreplace")
    elif (address := _client_address(caller)) is not None:
        identity = b"address " + address[:_IPV6_NETWORK_BYTES]
    else:
        return None
    return hashlib.blake2s(identity, key=_key_of_today(), digest_size=_HASH_BYTES).hexdigest()


def drop_old_key() -> None:
    """Drop the key of a day that has ended. Call this regularly, so that an idle app drops it too."""
    for day in _keys.copy().keys() - {_today()}:
        _keys.pop(day, None)


def reset_after_fork() -> None:
    """Drop the key in a forked worker, which may live past the end of the day."""
    _keys.clear()


def _today() -> int:
    return int(time.time() // DAY_S)


def _key_of_today() -> bytes:
    if (key := _keys.get(day := _today())) is None:
        key = _keys.setdefault(day, os.urandom(32))
        drop_old_key()
    return key


def _client_address(caller: Caller) -> bytes | None:
    """Return the public address that is nearest to the app, or else the internal one that is farthest.

    A client can put anything at the start of `X-Forwarded-For`, so the list is read from its end.
    """
    hops = caller.forwarded_for.rsplit(",", _MAX_PROXIES) if caller.forwarded_for else []
    if caller.peer and not (hops and environment.is_space()):  # On a Space, the peer is always a proxy.
        hops.append(caller.peer)
    address = None
    for address in filter(None, map(_parse, reversed(hops))):
        if not address.startswith(_INTERNAL_PREFIXES[len(address)]):
            break
    return address


def _parse(text: str) -> bytes | None:
    """Return the bytes of an address, which may have a port. Return `None` if the text is not an address."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:  # `ipaddress` would be several times slower, and this runs for every request.
        packed = socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text.partition("%")[0])
    except (OSError, ValueError):
        return None
    return packed.removeprefix(_IPV4_IN_IPV6)
