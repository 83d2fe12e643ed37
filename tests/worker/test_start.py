"""A worker's start leaves `transformers` to a child, and gets the same from it."""

import json
import subprocess
import sys
from pathlib import Path

from headrace_worker.checkpoint.pretrained import PretrainedReader
from tests.support.checkpoints import save_tiny_model

READ = """
import json, pathlib, sys
from headrace_worker.checkpoint.pretrained import PretrainedReader
reader = PretrainedReader(pathlib.Path(sys.argv[1]))
if sys.argv[2:]:
    import headrace_worker.lifetime
print(json.dumps([reader.read(), "transformers" in sys.modules]))
"""


def read_in_new_process(*arguments):
    return subprocess.run([sys.executable, "-c", READ, *arguments], capture_output=True, text=True)


def test_a_child_without_torch_reads_what_this_process_does(tmp_path):
    folder = save_tiny_model(tmp_path)

    ended = read_in_new_process(folder, "with all of the worker")

    assert json.loads(ended.stdout) == [list(PretrainedReader(Path(folder)).read()), False]
    assert not ended.stderr


def test_what_the_child_cannot_read_is_named(tmp_path):
    folder = save_tiny_model(tmp_path)
    Path(folder, "tokenizer.json").write_text("{")

    assert "Cannot read the tokenizer in" in read_in_new_process(folder).stderr.splitlines()[-1]
