"""What `transformers` makes of a checkpoint's configuration and tokenizer, as plain data.

Beside torch it imports `torch._dynamo`, and any of torchvision, accelerate and scikit-learn, which
takes longer than torch itself. So it runs in a child process, from which torch is hidden.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headrace_worker.checkpoint.files import reading

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]


class Pretrained(NamedTuple):
    whole: dict[str, Any]  # the configuration's attributes, with its defaults and aliases
    text: dict[str, Any]  # those of its text model, which may be the same
    tokenizer_json: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] | None = None
    highest_id: int | None = None


class PretrainedReader:
    """Begins at once, so that the caller can do other things before `read`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._child: subprocess.Popen[bytes] | None = None
        if "transformers" not in sys.modules:  # else a child would save nothing
            command = [sys.executable, "-P", "-m", __name__, str(folder)]
            with suppress(OSError):
                self._child = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
                )

    def read(self) -> Pretrained:
        """What a child fails at is done again here, which raises the cause."""
        if child := self._child:
            printed, _ = child.communicate()
            self._child = None
            with suppress(ValueError):
                return Pretrained(*json.loads(printed))
        return _read(self.folder)

    def close(self) -> None:
        if child := self._child:
            with child:
                child.kill()


def _read(folder: Path) -> Pretrained:
    import transformers

    with reading(folder, "config.json"):
        fields = json.loads((folder / "config.json").read_bytes())
        config = transformers.AutoConfig.for_model(**fields)
        configs = _attributes(config), _attributes(config.get_text_config())
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return Pretrained(*configs)
    with reading(folder, "the tokenizer"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
        named = tokenizer.special_tokens_map.items()
        return Pretrained(
            *configs,
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.get_chat_template() if tokenizer.chat_template else None,
            {name: token for name, token in named if isinstance(token, str)},
            max(tokenizer.get_vocab().values()),
        )


def _attributes(config: Any) -> dict[str, Any]:
    """Those that JSON can hold, in the form that it gives them."""
    from transformers import PreTrainedConfig

    of_its_kind = set(dir(type(config))) - set(dir(PreTrainedConfig))
    names = {"model_type", *vars(config), *config.attribute_map, *of_its_kind}
    attributes = {}
    # The first is text only without torch, and Python leaves the second on a class that it copies.
    for name in names - {"dtype", "__slotnames__"}:
        with suppress(AttributeError, TypeError, NotImplementedError):
            attributes[name] = json.loads(json.dumps(getattr(config, name)))
    return attributes


def _read_for_parent(folder: Path) -> None:
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # such as that torch is missing
    with suppress(Exception):
        print(json.dumps(_read(folder)), flush=True)
    os._exit(0)  # the parent need not wait for the interpreter to be taken down


if __name__ == "__main__":
    _read_for_parent(Path(sys.argv[1]))
