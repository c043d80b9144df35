"""Tracks who owns each page. Pages have reference counts, and full prompt pages are shared."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SPARE_PAGE = 0
"""Padding rows write here. It is never handed out."""


def page_keys(rows: NDArray[np.int32], salt: bytes, page_size: int) -> list[bytes]:
    """Return a key for each full page: a hash of `salt` and of every id up to the page's end."""
    digest, keys = hashlib.blake2b(salt, digest_size=16), []
    for end in range(page_size, len(rows) + 1, page_size):
        digest.update(rows[end - page_size : end].tobytes())
        keys.append(digest.digest())
    return keys


class PagePool:
    """A page is free, held, or idle: held by nobody, but kept for a later prompt."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self._free = list(range(pages, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._holders = [0] * (pages + 1)
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, keys: Sequence[bytes]) -> list[int]:
        """Hold the pages of the longest prefix of `keys` that is cached."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] += 1
            pages.append(page)
        return pages

    def publish(self, key: bytes, page: int) -> None:
        """Offer a full page to later prompts. The first page with a content is the one kept."""
        if self._by_key.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)
