"""The hash function under every id and key. Stores hold its results, so they must not change."""

import hashlib


def hash_text(text: str, size: int = 16) -> str:
    """`size` bytes, as hex digits, that stand for `text`."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def short_name(*parts: str, size: int = 16) -> str:
    """Hex digits that stand for `parts`, where they could not be a file's name or be typed."""
    return hash_text(ascii(parts), size)
