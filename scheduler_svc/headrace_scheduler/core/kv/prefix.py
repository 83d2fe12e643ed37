"""Name a prefix by a chain of hashes, one for each page."""

from array import array
from hashlib import blake2b

from headrace_protocol.admitted import AdmittedRequest
from headrace_protocol.wire import pack

KEY_BYTES = 16
TOKEN_BYTES = array("i").itemsize


def child_key(parent: bytes, tokens: bytes) -> bytes:
    return blake2b(parent + tokens, digest_size=KEY_BYTES).digest()


def is_checkpoint(pages: int) -> bool:
    """Replicas tell each other only of prefixes of these lengths: four for each doubling."""
    return pages > 1 and pages % (1 << max(pages.bit_length() - 3, 0)) == 0


def checkpoint_name(key: bytes) -> str:
    return key[:8].hex()


class Chain:
    """The keys of a list of tokens, which may grow. Each is made when it is first needed."""

    def __init__(self, request: AdmittedRequest, tokens: list[int], page_size: int) -> None:
        self._tokens = tokens
        self.page_size = page_size
        positions = request.controls.position_ids if request.controls else []
        # All that shapes the KV, or limits who may share it, belongs in the root.
        root = blake2b(
            pack([request.tenant, request.cache_salt, *positions, *request.kv_digests]),
            digest_size=KEY_BYTES,
            person=b"root",
        )
        self._keys = [root.digest()]

    def key(self, pages: int) -> bytes:
        """Of the prefix that fills this many pages."""
        keys = self._keys
        if len(keys) <= pages:
            size = self.page_size
            tokens = array("i", self._tokens[(len(keys) - 1) * size : pages * size]).tobytes()
            for at in range(0, len(tokens), step := size * TOKEN_BYTES):
                keys.append(child_key(keys[-1], tokens[at : at + step]))
        return keys[pages]

    def keys(self, start: int, end: int) -> list[bytes]:
        """Of the prefixes that end with each of these pages."""
        self.key(end)
        return self._keys[start + 1 : end + 1]

    def key_of_first(self, length: int) -> bytes:
        """Of this many tokens, which need not fill their last page."""
        pages = length // self.page_size
        return child_key(self.key(pages), self.content(pages, length))

    def share_keys(self, other: "Chain", length: int) -> None:
        """Take over what another has worked out for the tokens that they have in common."""
        self._keys = other._keys[: length // self.page_size + 1]

    def content(self, index: int, end: int) -> bytes:
        """The tokens of one page that come before the position `end`."""
        start = index * self.page_size
        return array("i", self._tokens[start : min(start + self.page_size, end)]).tobytes()

    def checkpoints(self) -> dict[int, str]:
        """By their lengths in tokens, the shortest first."""
        lengths = filter(is_checkpoint, range(len(self._tokens) // self.page_size + 1))
        return {pages * self.page_size: checkpoint_name(self.key(pages)) for pages in lengths}
