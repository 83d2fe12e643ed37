"""Find a checkpoint's files, in a folder or on the hub, and say which one cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace_protocol.errors import HeadraceError

DESCRIPTION = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "vocab.txt"]
WEIGHTS = ["model*.safetensors"]


def fetch(model: str, patterns: list[str], in_subfolders: bool = False) -> Path:
    """A folder that has those of the model's files that match `patterns`."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/", "~")):
        raise HeadraceError(f"The model {model!r} is not a folder.")
    import httpx  # a model in a folder need not wait for these

    from headrace_worker.checkpoint.hub import download

    try:
        return download(model, patterns, in_subfolders)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise HeadraceError(
            f"The model {model!r} is not a folder, and it could not be fetched from the "
            f"Hugging Face hub ({first_line(error)})."
        ) from None


@contextmanager
def reading(folder: Path, what: str) -> Iterator[None]:
    """Whatever a damaged file raises becomes one sentence that names it."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise HeadraceError(f"Cannot read {what} in {folder}: {first_line(error)}.") from None


def first_line(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:1]).rstrip(".:")
