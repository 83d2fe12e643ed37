import re
from typing import get_args

import pytest

from headrace_protocol.queue.scripts import ScriptName, _script
from tests.support.doc_examples import ROOT

DEFINED = re.compile(r"^local function (\w+)", re.MULTILINE)
LUA = "".join(path.read_text() for path in ROOT.glob("protocol/**/shared/*.lua"))


@pytest.mark.parametrize("name", get_args(ScriptName))
def test_a_script_has_each_shared_function_that_it_calls_and_not_all(name):
    script, shared = _script(name), set(DEFINED.findall(LUA))
    called = set(re.findall(r"(?<![.:\w])(\w+)\(", re.sub("--.*", "", script)))

    assert called & shared <= set(DEFINED.findall(script))
    assert len(shared - called) > 10
