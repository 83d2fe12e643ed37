"""The examples that the suite has no time for: pytest tests/manual/run_the_rest.py"""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from headrace import Executor
from tests.manual.pages import example_with
from tests.support.checkpoints import SMOLLM
from tests.support.doc_examples import ROOT
from tests.support.mamba import save_tiny_mamba
from tests.support.oracle import greedy_tokens
from tests.support.peft_adapters import STYLES, save_adapter
from tests.support.processes import HTTP, free_port, wait_until
from tests.support.sounds import SPEECH, WORDS

PERFORMANCE = "docs/performance.md"
FIRST_ROW = " | head -n 1"  # of a simulation whose rows take minutes in all
FEW_REQUESTS = {"--workload chat": "MODEL --requests 4 --input-len 16 --output-len 8"}


def output_of(script):
    ended = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


@contextmanager
def in_background(script):
    """Yields the shell, and then ends it and all that it started."""
    script = f"trap wait TERM\n{script}\nwait"
    shell = subprocess.Popen(["bash", "-ec", script], start_new_session=True)
    try:
        yield shell
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        shell.wait(60)


@contextmanager
def serving(script, url):
    def is_ready():
        assert shell.poll() is None, "the server exited"
        with suppress(httpx.TransportError):
            return HTTP.get(f"{url}/readyz").is_success

    with in_background(script) as shell:
        wait_until(is_ready, timeout=400, interval=0.2)
        yield HTTP.get(f"{url}/v1/models").json()["data"][0]["id"]


def queue_benchmark(arguments):
    return example_with(PERFORMANCE, "benchmarks.NAME", {"NAME": arguments})


# Each command that ends by itself, and words that it must print.
COMMANDS = {
    "t5": (example_with("docs/encoder-decoder.md", "headrace generate"), "Das Haus ist wunderbar."),
    "experts": (example_with("docs/experts.md", "save_mixture"), ""),
    "streaming": (example_with("docs/weight-streaming.md", "generate"), "Each step fetches"),
    "profile": (example_with("docs/profiling.md", "--profile-steps"), "layer 1 attention"),
    "baseline": (example_with(PERFORMANCE, "--baseline"), "ours / transformers"),
    "adapters": (example_with("docs/benchmark.md", "--adapters 32", FEW_REQUESTS), "adapters"),
    "eagle": (
        example_with("docs/benchmark.md", "--head", {"--head": "MODEL --steps 2 --head"})
        + "\n"
        + example_with("docs/benchmark.md", "--speculation eagle", FEW_REQUESTS)
        + " --random-weights",
        "throughput",
    ),
    "kv_transfer": (
        example_with(PERFORMANCE, "kv_transfer").strip() + " MODEL --input-len 64 --requests 1",
        "gb_per_s",
    ),
    "perplexity": (
        example_with("docs/quantization.md", "perplexity", {SMOLLM: f"{SMOLLM} --passages 2"}),
        '"both"',
    ),
    "acceptance": (example_with(PERFORMANCE, "acceptance") + " --max-tokens 8", "draft-model"),
    "pipeline": (example_with(PERFORMANCE, "benchmarks.pipeline").strip() + FIRST_ROW, "busy"),
    "pools": (
        example_with(PERFORMANCE, "benchmarks.pools").strip() + FIRST_ROW,
        "between_tokens_ms",
    ),
    "planning": (example_with(PERFORMANCE, "benchmarks.planning"), "ms"),
    "fleet_cache": (example_with(PERFORMANCE, "fleet_cache") + " --conversations 8", "{"),
    "stream_pause": (queue_benchmark("stream_pause --runs 1 --fault 'kill worker'"), "kill worker"),
    "deep_queue": (queue_benchmark("deep_queue --depths 2000 --probes 5"), "2000"),
    "idle_latency": (queue_benchmark("idle_latency --probes 5"), "p50_ms"),
    "redis_capacity": (queue_benchmark("redis_capacity --load unstreamed"), "unstreamed"),
    "gateway_capacity": (queue_benchmark("gateway_capacity --load requests --callers 2"), "{"),
    "batch_memory": (
        example_with("docs/batch-command.md", "batch_memory") + " --lines 100",
        '"each_answered_once": true',
    ),
    "simulation": (example_with("docs/architecture.md", "simulation") + " --steps 500", "steps"),
    "states": (example_with("docs/recurrent.md", "simulation") + " --steps 500", "steps"),
    "chaos": (
        example_with(
            "docs/guarantees.md", "chaos --requests", {"2000": 40, "faults 100": "faults 3"}
        ),
        "",
    ),
    "chaos_pools": (example_with("docs/guarantees.md", "--pools", {"800": 40, "38": 3}), ""),
}

# Each `headrace serve` of a decoder, and fields that a request to it has.
NGRAM, DRAFT_MODEL = example_with("docs/speculation.md", "headrace serve").split("\n", 1)
SERVERS = {
    "tp": (example_with("docs/parallelism.md", "--tp 3"), {}),
    "pools": (example_with("docs/pools.md", "--context-replicas"), {}),
    "fp8": (example_with("docs/quantization.md", "headrace serve"), {}),
    "ngram": (NGRAM, {}),
    "draft-model": (DRAFT_MODEL, {}),
    "debug": (example_with("docs/debug-tensors.md", "headrace serve"), {}),
    "adapters": (example_with("docs/adapters.md", "headrace serve"), {"model": "pirate"}),
    "post-processor": (
        example_with("docs/post-processors.md", "headrace serve"),
        {"logits_post_processor_name": "no-stutter"},
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_ends_well(name, tiny_clone):
    script, words = COMMANDS[name]

    print(output := output_of(script))

    assert words in output


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_answers(name, tiny_clone, url):
    script, fields = SERVERS[name]
    save_adapter("adapters/pirate", str(Path("MODEL").resolve()), **STYLES["whole"])

    with serving(script, url) as model:
        body = {"model": model, "prompt": "The sea is", "max_tokens": 8, "ignore_eos": True}
        answer = HTTP.post(f"{url}/v1/completions", json=body | fields)

    assert answer.raise_for_status().json()["usage"]["completion_tokens"] == 8


def test_the_server_of_embeddings_answers(url):
    with serving(example_with("docs/embeddings.md", "headrace serve"), url) as model:
        answer = HTTP.post(f"{url}/v1/embeddings", json={"model": model, "input": "The tide"})

    assert len(answer.json()["data"][0]["embedding"]) == 384


def test_curl_has_speech_transcribed(url, monkeypatch):
    monkeypatch.chdir(SPEECH.parent)
    curl = example_with("docs/transcription.md", "curl", {"http://127.0.0.1:8000": url})

    with serving(example_with("docs/transcription.md", "headrace serve"), url):
        assert json.loads(subprocess.check_output(["bash", "-ec", curl]))["text"] == WORDS


@pytest.mark.parametrize("starter", ["by hand", "torchrun"])
def test_ranks_started_apart_make_one_replica(starter, tiny_clone, redis_url):
    places = {"redis://127.0.0.1:6379": redis_url, ":5570": f":{free_port()}", "29500": free_port()}
    script = example_with("docs/parallelism.md", "WORLD_SIZE", places)
    if starter == "torchrun":
        port = {"torchrun": f"torchrun --master-port {free_port()}"}
        ranks = example_with("docs/parallelism.md", "torchrun", port).strip() + " &"
        script = "\n".join([*(e for e in script.splitlines() if "RANK=" not in e), ranks])

    with in_background(script), Executor.connect(redis_url, SMOLLM) as executor:
        wait_until(lambda: executor.get_queue_stats().replicas, timeout=400, interval=0.2)
        [output] = executor.generate([[5, 6, 7]], 8, progress=False)

    assert output.token_ids == greedy_tokens(str(Path(SMOLLM).resolve()), [5, 6, 7], 8)


def test_mamba_is_launched(url, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("HEADRACE_KV_CACHE_TOKENS")
    folder = repr(save_tiny_mamba(tmp_path))

    exec(example_with("docs/recurrent.md", "Executor.launch", {"MAMBA_FOLDER": folder}), {})

    assert capsys.readouterr().out.count("\n") >= 3


def test_a_subscriber_hears_the_response(stack):
    queue = f"queue='headrace:{{{stack.name}}}'"
    cli = f'redis-cli() {{ command redis-cli -s {stack.redis_url.removeprefix("unix://")} "$@"; }}'
    listen = example_with("docs/redis-protocol.md", "SUBSCRIBE")
    send = example_with("docs/redis-protocol.md", "XADD", {SMOLLM: stack.name})
    heard = Path(stack.redis_url.removeprefix("unix://")).with_name("heard")
    heard.touch()

    with in_background(f"{queue}\n{cli}\n{listen} >{heard}"):
        wait_until(lambda: b"subscribe" in heard.read_bytes())
        subprocess.check_output(["bash", "-ec", f"{cli}\n{send}"])
        wait_until(lambda: b"finish_reason" in heard.read_bytes())


@pytest.fixture
def clone(url, tmp_path, monkeypatch):
    """Works in a new clone of HEAD. Its `.venv` borrows every package but Headrace, to save GBs."""
    subprocess.check_call(["git", "clone", "--quiet", ROOT, clone := tmp_path / "clone"])
    (borrowed := tmp_path / "borrowed").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "headrace" not in package.name:
            (borrowed / package.name).symlink_to(package)
    venv.create(clone / ".venv", with_pip=True)
    [site_packages] = clone.glob(".venv/lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(str(borrowed))
    monkeypatch.setenv("PATH", str(clone / ".venv/bin"), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(clone)
    return clone


def test_the_readme_is_followed_in_a_new_clone(clone, url):
    first_run = example_with("README.md", "./check", {"./check": ""})  # which runs these tests
    curl = example_with("README.md", "curl", {"http://127.0.0.1:8000": url})

    assert "salt" in subprocess.check_output(["bash", "-ec", first_run], text=True)
    with serving(example_with("README.md", "./run serve"), url):
        assert "salt" in json.loads(output_of(curl))["choices"][0]["message"]["content"]


def test_it_is_installed_from_a_git_url_and_finds_a_packages_post_processor(
    clone, tiny_model, tmp_path, url, monkeypatch
):
    (package := tmp_path / "mine").mkdir()
    entry_point = example_with("docs/post-processors.md", "entry-points")
    project = '[project]\nname = "my_package"\nversion = "1"\n'
    (package / "pyproject.toml").write_text(project + entry_point)
    shutil.copy(ROOT / "examples/post_processors.py", package / "my_package.py")
    monkeypatch.chdir(tmp_path)
    output_of(f"pip install git+file://{ROOT} {package}")
    body = {"prompt": "The sea is", "max_tokens": 8, "logits_post_processor_name": "no-stutter"}

    assert str(clone / ".venv") in output_of("python -c 'import headrace; print(headrace)'")
    assert output_of("headrace --version").startswith("headrace 0.")
    with serving(f"headrace serve {tiny_model}", url) as model:
        HTTP.post(f"{url}/v1/completions", json=body | {"model": model}).raise_for_status()


def test_the_charts_files_are_rendered_as_they_are(clone):
    output_of(example_with("docs/contributing.md", "helm.render", {"python": sys.executable}))
    output_of(example_with("docs/deployment.md", "helm.render", {"python": sys.executable}))

    assert output_of("git status --porcelain") == ""
