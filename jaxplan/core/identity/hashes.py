"""The hash functions under every id and key. Stores hold their results, so they must not change."""

import hashlib
from collections.abc import Iterable

SIZE = 16
"""The bytes in a hash, unless it is asked to be shorter."""

content_hash = hashlib.sha256
"""For what may be long, or arrive in pieces: arrays, files, bytecode and journals' requests."""


def hash_bytes(data: bytes, size: int = SIZE) -> bytes:
    """`size` bytes that stand for `data`."""
    return hashlib.blake2b(data, digest_size=size).digest()


def hash_text(text: str, size: int = SIZE) -> str:
    """`size` bytes, as hex digits, that stand for `text`."""
    return hash_bytes(text.encode(errors="surrogatepass"), size).hex()


def short_name(*parts: str, size: int = SIZE) -> str:
    """Hex digits that stand for `parts`, where they could not be a file's name or be typed."""
    return hash_text(ascii(parts), size)


def hash_each(items: Iterable[bytes], stem: bytes = b"", size: int = SIZE) -> list[str]:
    """`hash_bytes(stem + item, size).hex()` for each of many items, in a third of the time."""
    fresh, digests = hashlib.blake2b(stem, digest_size=size).copy, []
    for item in items:
        (hasher := fresh()).update(item)
        digests.append(hasher.hexdigest())
    return digests
