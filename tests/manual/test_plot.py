"""The plot in docs/performance.md shows what its tables say."""

import subprocess
import sys
from xml.etree import ElementTree

from tests.manual.pages import example_with
from tests.support.doc_examples import ROOT


def labels(path):
    return [each.text for each in ElementTree.parse(path).iterfind(".//{*}text")]


def test_the_plot_is_not_stale(tmp_path):
    command = example_with("docs/performance.md", "benchmarks.plot", {"python": sys.executable})

    subprocess.run(f"{command} {tmp_path}/new.svg", shell=True, check=True, cwd=ROOT)

    assert labels(ROOT / "docs/h100.svg") == labels(tmp_path / "new.svg")
