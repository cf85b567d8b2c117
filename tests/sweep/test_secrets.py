"""The value of an environment variable is never stored or shown, whatever a trial does with it."""

import os
from pathlib import Path

import pytest

import jaxplan as jp
from jaxplan.cli import main
from jaxplan.core.secrets import Secrets
from jaxplan.store.values.masked import MaskedCodec
from jaxplan.sweep.run.answers import keep_answer

TOKEN = "hunter-22"
FUNCTION = """
def build(token, x, n):
    if x > 1:
        raise ValueError(f"{token['pw']} was refused")
    return {"used": f"with {token['pw']}", "label": "layer 1 of 3"}
"""
STEPS = """
import jaxplan as jp

def fetch(token):
    print("fetched", file=(log := open("log", "a")))
    log.close()
    raise OSError(f"401 for ?t={token}")

def read(path):
    return path, float(path.read_text())

def step(token, path):
    try:
        yield jp.Effect(fetch, token)
    except OSError as error:
        caught = str(error)
    back, number = yield jp.Effect(read, path)
    offset = yield jp.Suspend(f"use {token}?")
    return number + offset if (caught, back) == (f"401 for ?t={token}", path) else -1

def build(token, path):
    g = jp.Graph(token)
    g.output(y=g.step(lambda: step(token, path)))
    return g
"""


def leaks():
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert files
    return [file for file in files if TOKEN.encode() in file.read_bytes()]


def test_errors_and_outputs_hold_the_reference_and_other_text_stays(project, monkeypatch, capsys):
    project(FUNCTION)
    Path("c.yaml").write_text(
        "function: e.py:build\n"
        "params: {token: '${oc.decode:${oc.env:LOGIN}}', n: '${oc.decode:${oc.env:N}}'}"
    )
    monkeypatch.setenv("LOGIN", f"{{user: bob, pw: {TOKEN}}}")
    monkeypatch.setenv("N", "1")
    used, refused = jp.run_config("c.yaml", ["x=1,2"], out="out")
    assert used.outputs == {"used": "with ${oc.env:LOGIN}", "label": "layer 1 of 3"}
    assert "${oc.env:LOGIN} was refused" in refused.error
    with pytest.raises(SystemExit):
        main(["plan", "c.yaml", "x=2"])
    assert "${oc.env:LOGIN} was refused" in capsys.readouterr().out
    assert not leaks()


def test_a_journal_and_a_record_of_files_replay_exactly_without_holding_it(project, monkeypatch):
    run = project(STEPS, "params: {token: '${oc.env:TOKEN}', path: {path: '${oc.env:DATA}/n'}}")
    (data := Path(f"{TOKEN}-data").absolute()).mkdir()
    (data / "n").write_text("2")
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("DATA", str(data))
    [question] = run()[0].pending
    assert (question.prompt, leaks()) == ("use ${oc.env:TOKEN}?", [])
    keep_answer(Path("out"), question.id, 10)
    assert [run()[0].output("y") for _ in range(2)] == [12, 12]
    assert (Path("log").read_text(), leaks()) == ("fetched\n", [])


def test_a_value_that_cannot_be_filled_in_again_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", f"é'{TOKEN}\\")
    value = [repr(os.environ["TOKEN"]), {os.environ["TOKEN"]: 1}]
    with Secrets.of("${oc.env:TOKEN}").hiding():
        blob = MaskedCodec(tmp_path).encode(value)
    assert TOKEN.encode() not in blob
    assert MaskedCodec(tmp_path).decode(blob) == value
    monkeypatch.setenv("TOKEN", "another")
    with pytest.raises(jp.StoreError, match="variable TOKEN, which has changed"):
        MaskedCodec(tmp_path).decode(blob)
