"""Run the Lua scripts that make each change to a queue atomic.

Each file in lua/ says what it takes and returns, and is safe to run twice.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeVar

import msgpack
from redis.asyncio import Redis
from redis.exceptions import NoScriptError

from headrace_protocol.queue.connection import explaining_failures
from headrace_protocol.queue.keys import INTAKE_GROUP, QueueKeys
from headrace_protocol.wire import FORMAT_VERSION

ScriptName = Literal[
    "submit", "attend", "cancel", "overview", "read",
    "register", "open", "admit", "claim", "append", "renew", "restore", "reap", "release", "offer",
    "keep", "keep_accepted", "task", "survey", "list", "retry", "store", "unstore",
]  # fmt: skip

# A Redis that is out of memory refuses new requests, but lets the accepted ones finish.
_FLAGS = dict.fromkeys(["submit", "keep", "retry", "store"], "")
_FLAGS |= dict.fromkeys(["overview", "read", "survey", "list"], "no-writes")
_OTHER_FLAGS = "allow-oom"
_ALSO_NEEDS = {"admit": ["admitting"], "claim": ["admitting", "affinity"], "offer": ["affinity"]}
_FILES = {"keep_accepted": "keep"}  # the same script, with other flags
_FUNCTION = re.compile(  # at the top level, on one line or on several
    r"(^local function (?:[^\n]* end(?: +--[^\n]*)?|.*?\nend)$)", re.MULTILINE | re.DOTALL
)

# A script is several times slower just after Redis has forked, when each page it writes is copied.
MAX_REQUESTS_PER_CALL = 32
_MAX_CALL_BYTES = 2**20

T = TypeVar("T")


class QueueScripts:
    def __init__(self, redis: Redis, keys: QueueKeys) -> None:
        # The other keys share the hash tag, and so the Cluster slot. While a slot is being moved,
        # a script would fail halfway, at the first key that has left. Naming a key that is always
        # missing makes Redis refuse the whole script instead.
        self._keys = [keys.requests, keys.never_written]
        self._redis = redis

    async def run(self, name: ScriptName, **arguments: Any) -> Any:
        """Raises UnavailableError if Redis fails; the script may have run all the same."""
        packed = msgpack.packb(arguments, use_bin_type=False)  # Lua's msgpack has no bin type
        command = "EVALSHA", _sha(name), len(self._keys), *self._keys, packed
        with explaining_failures():
            try:
                return await self._redis.execute_command(*command)
            except NoScriptError:
                await self._redis.script_load(_script(name))
                return await self._redis.execute_command(*command)


def split_for_redis(
    items: Iterable[T], size: Callable[[T], int] = lambda _: 0, most: int = MAX_REQUESTS_PER_CALL
) -> Iterator[list[T]]:
    """Parts small enough, in number and in bytes, that a script for one holds nobody up."""
    part: list[T] = []
    total = 0
    for item in items:
        if part and (len(part) == most or total + size(item) > _MAX_CALL_BYTES):
            yield part
            part, total = [], 0
        part.append(item)
        total += size(item)
    if part:
        yield part


@cache
def _sha(name: str) -> str:
    return hashlib.sha1(_script(name).encode(), usedforsecurity=False).hexdigest()


@cache
def _script(name: str) -> str:
    flags = _FLAGS.get(name, _OTHER_FLAGS)
    head = f"#!lua flags={flags}\nlocal FORMAT, GROUP = {FORMAT_VERSION}, '{INTAKE_GROUP}'\n"
    folder = files("headrace_protocol") / "lua"
    shared = ["keys", "lines", "pools", "adapters", "stored", "waiting", "endings", "replicas"]
    shared += _ALSO_NEEDS.get(name, [])
    parts = *(f"shared/{each}" for each in shared), _FILES.get(name, name)
    texts = ((folder / f"{part}.lua").read_text(encoding="utf-8") for part in parts)
    return head + _without_unused_functions("".join(texts))


def _without_unused_functions(script: str) -> str:
    """Redis makes every function anew at each call, which can take as long as the work."""
    kept, used = [], set[str]()
    for piece in reversed(_FUNCTION.split(script)):
        words = re.findall(r"\w+", re.sub("^ *--.*", "", piece, flags=re.MULTILINE))
        if not _FUNCTION.fullmatch(piece) or words[2] in used:
            kept.append(piece)
            used.update(words)
    return "".join(reversed(kept))
