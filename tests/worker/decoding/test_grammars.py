"""Grammars: compiled beside the steps, and held to by every row that has one."""

import json
import re
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jsonschema_rs
import psutil
import pytest
import torch
from llguidance import LLMatcher

from headrace_protocol.replica.controls import Controls
from headrace_protocol.replica.plan import Prepare, Prepared, Ready, Reset
from headrace_protocol.settings.service import ReplicaSettings
from headrace_protocol.wire import pack
from headrace_worker.decoding import grammars
from headrace_worker.decoding.controller import Controller
from headrace_worker.decoding.stages.grammar import Grammar
from headrace_worker.serving import _Session
from headrace_worker.step.timeline import CpuSpan, GpuSpan
from tests.support.byte_vocabulary import BOS, END_OF_TURN, EOS, one_token_a_byte
from tests.support.controlled import Job, load, new_plan, run, run_plans

TOKENIZER, ENDS = one_token_a_byte(), [EOS, END_OF_TURN]
SCHEMA = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 3, "maximum": 99},
    },
    "required": ["on", "n"],
    "additionalProperties": False,
}


def preparations(runner):
    return next(each for each in runner.errands if Prepare in each.takes)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def regex(pattern, **more):
    return {"grammar": LLMatcher.grammar_from_regex(pattern), "end_ids": ENDS} | more


def text_of(job):
    """Up to its end id, after which its slot ran on."""
    tokens = job.earlier + job.made
    end = next(at for at, token in enumerate(tokens) if token in ENDS)
    assert not job.errors and set(tokens[end:]) <= set(ENDS)
    return TOKENIZER.decode(tokens[:end])


def prepare(runner, *sources):
    for ticket, grammar in enumerate(sources):
        preparations(runner).take(Prepare(7, ticket, pack(Controls(grammar=grammar).model_dump())))


def await_prepared(runner):
    answers = []
    while preparations(runner).is_pending:
        time.sleep(0.001)
        answers += preparations(runner).take_finished()
    return sorted(answers)


def test_each_row_keeps_to_its_own_grammar(runner):
    schema = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    pattern, tempting = r"[a-c]{2,5}(é|ß)[0-9]", {"bias_ids": [EOS, 3], "bias_values": [50.0, 50.0]}
    kinds = [{"grammar": schema, "end_ids": ENDS}, regex(pattern, **tempting), None] * 5
    jobs = [Job(ids("x" * (1 + 2 * n)), each, 24, 2.0, key=n) for n, each in enumerate(kinds)]

    run(runner, *jobs)

    assert all(jsonschema_rs.is_valid(SCHEMA, json.loads(text_of(job))) for job in jobs[0::3])
    assert [text for text in map(text_of, jobs[1::3]) if not re.fullmatch(pattern, text)] == []
    assert len({text_of(job) for job in jobs[1::3]}) > 1
    assert jobs[2].made == run(runner, replace(jobs[2]))[0].made
    [resumed] = run(runner, replace(jobs[0], earlier=jobs[0].made[:9], count=15))
    assert text_of(resumed) == text_of(jobs[0])


def candidates(result):
    return [sorted(each.top_ids) for each in result.outputs]


def test_beams_branch_and_may_end_only_where_the_text_is_complete(runner):
    beam = Job(ids("x"), regex("a(bd|ce?)", candidates=8))
    branch = replace(beam, earlier=ids("ac"))
    plans = [
        new_plan(0, [beam.start(0)], [(0, 0, ids("x"), True)]),
        new_plan(1, [], [(0, 1, ids("a"), True)]),
        new_plan(2, [branch.start(1)], [(0, 2, ids("b"), True), (1, 0, ids("xac"), True)]),
        new_plan(3, [], [(0, 3, ids("d"), True), (1, 3, ids("e"), True)]),
    ]

    assert list(map(candidates, run_plans(runner, plans))) == [
        [ids("a")],
        [ids("bc")],
        [ids("d"), ids("e") + ENDS],
        [ENDS, ENDS],
    ]


def test_only_the_requests_end_ids_end_it_even_if_one_is_text(runner):
    controls = regex("[ab]c", candidates=8, end_ids=ids("b"))

    first, last = run(runner, Job([1], controls, 1), Job([1], controls, 1, earlier=ids("ac")))

    assert (first.outputs[0].top_ids, last.outputs[0].top_ids) == (ids("a"), ids("b"))


def test_text_that_reads_like_a_special_token_is_spelled_out(runner):
    text, token = (
        Job([1], {"grammar": f'start: {start} "a"', "end_ids": ENDS}, count=12, temperature=1)
        for start in ('"<s>x</s>"', "<s>")
    )

    run(runner, text, token)

    assert text_of(text) == "<s>x</s>a"
    assert token.made[:2] == [BOS, *ids("a")]


def test_a_matcher_that_fails_takes_only_its_own_row(runner):
    astray, unusable, sound = run(
        runner,
        Job([1], regex("ab"), earlier=ids("z")),
        Job([1], {"grammar": "start: (", "end_ids": ENDS}),
        Job([1], regex("ab")),
    )

    assert astray.outputs[0].error.startswith("The grammar failed: ")
    assert unusable.outputs[0].error.startswith("The grammar cannot be used: ")
    assert text_of(sound) == "ab"


def test_prepared_says_what_is_wrong(runner):
    wrong = {
        "start: (": "Expected",
        "start: /(?=a)b/": "look-around",
        "{not json": "cannot be used",
        'start: start "a"': "cannot be used",
        LLMatcher.grammar_from_json_schema({"enum": []}): "Unsatisfiable",
        "start: " + "(" * 20_000 + '"a"' + ")" * 20_000: "cannot be used",
        " " * (grammars.MAX_GRAMMAR_CHARACTERS + 1): "the limit is",
    }
    prepare(runner, 'start: "fine"', "", *wrong)

    fine, none, *others = await_prepared(runner)

    assert (fine, none) == (Prepared(7, 0, ""), Prepared(7, 1, ""))
    for answer, words in zip(others, wrong.values(), strict=True):
        assert words in answer.error and "\n" not in answer.error


@pytest.fixture
def held(monkeypatch):
    """The grammar "slow" compiles only once this is set."""
    event, compile_ = threading.Event(), grammars.compile_grammar

    def compile_slowly(tokenizer, grammar):
        assert "slow" not in grammar or event.wait(60)
        return compile_(tokenizer, grammar)

    monkeypatch.setattr(grammars, "compile_grammar", compile_slowly)
    yield event
    event.set()


def test_steps_and_other_grammars_go_on_while_one_compiles(runner, held):
    prepare(runner, 'start: "slow"')

    [job] = run(runner, Job([1], regex("quick")))

    assert (text_of(job), preparations(runner).take_finished()) == ("quick", [])
    held.set()
    assert await_prepared(runner) == [Prepared(7, 0, "")]


@pytest.mark.parametrize(
    ("seconds", "most_bytes", "words"),
    [(0.2, 2**30, "did not compile in 0.2 s"), (300, 2**24, "need more than 16 MiB")],
    ids=["time", "memory"],
)
def test_a_grammar_that_passes_a_limit_is_stopped(
    tiny_model, monkeypatch, seconds, most_bytes, words
):
    monkeypatch.setattr("headrace_protocol.grammars.trials.MAX_COMPILE_BYTES", most_bytes)
    runner = load(tiny_model, "cpu", grammar_timeout_s=seconds).runner
    before = set(psutil.Process().children())

    prepare(runner, regex("a?" * 60_000)["grammar"])

    assert words in await_prepared(runner)[0].error
    assert set(psutil.Process().children()) <= before


def session_of(runner, inbox, sent):
    link = SimpleNamespace(
        send=sent.append,
        receive=lambda wait_ms: inbox.pop(0) if inbox else time.sleep(wait_ms / 1000),
        take_disconnection=lambda: False,
    )
    card = SimpleNamespace(model_dump=dict)
    return _Session(runner, card, lambda: None, link, ReplicaSettings(model="m"), 0, None)


def test_the_loop_answers_a_prepare_of_its_own_epoch_alone(runner):
    controls, sent = pack(Controls(grammar='start: "looped"').model_dump()), []
    inbox = [Reset(1), Prepare(1, 1, controls), Reset(2)]
    inbox += [Prepare(1, 2, controls), Prepare(2, 3, controls)]
    session = session_of(runner, inbox, sent)

    while inbox or preparations(runner).is_pending:
        session.turn(may_reset=True)

    second = [type(each) for each in sent].index(Ready, 1)
    assert sent[second + 1 :] == [Prepared(2, 3, "")]


@torch.inference_mode()
def test_a_result_leaves_before_the_next_steps_masks_are_computed(runner, monkeypatch):
    """Here a step is over only once the next has waited for it."""
    events, job = [], Job([BOS], regex("[a-z]{9}"))

    def noted(method, event):
        return lambda *given: (method(*given), events.append(event))

    first = new_plan(0, [job.start(0)], [(0, 0, job.prompt, True)])
    session = session_of(runner, [Reset(0), first, new_plan(1, decodes=[(0, 1)])], events)
    monkeypatch.setattr(session, "_set_alarm", events.append)
    with monkeypatch.context() as patch:
        patch.setattr(Grammar, "apply", noted(Grammar.apply, "masks"))
        patch.setattr(Controller, "_add_to_host", noted(Controller._add_to_host, "waited"))
        for span in CpuSpan, GpuSpan:
            patch.setattr(span, "is_over", lambda _: events[-1] == "waited")
        for _ in range(3):
            session.turn(may_reset=True)
    while runner.is_busy:
        runner.take_result(None)

    seen = [getattr(each, "step", each) for each in events[1:]]
    assert seen == [True, "masks", "waited", 0, True, "masks"]  # the alarm stays on


def test_a_grammar_is_compiled_once_unless_it_has_left_the_cache(runner, monkeypatch):
    compiled, compile_ = [], grammars.compile_grammar
    monkeypatch.setattr(grammars, "_CACHED_GRAMMARS", 1)
    monkeypatch.setattr(
        grammars, "compile_grammar", lambda *args: compiled.append(args[1]) or compile_(*args)
    )
    old, new = regex("old"), regex("new")
    for each in (old, new):
        prepare(runner, each["grammar"], each["grammar"])
        await_prepared(runner)

    jobs = run(runner, Job([1], new), Job([1], old), Job([2], old))

    assert list(map(text_of, jobs)) == ["new", "old", "old"]
    assert compiled == [each["grammar"] for each in (old, new, old)]


def test_a_model_with_no_tokenizer_refuses_grammars():
    assert "needs a tokenizer" in grammars.Grammars(None, 1).get('start: "a"')
