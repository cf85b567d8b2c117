import base64
from collections import Counter
from html.parser import HTMLParser
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxplan.store import Store

EXPERIMENT = """
import jaxplan as jp

def build(label):
    if label == "bad":
        raise ValueError("<script>alert(1)</script>")
    g = jp.Graph("<i>name")
    rate = g.input("rate", shape=())

    def decay(x):
        return jp.Next(x * rate, until=x < 0.1, record={"<b>x": x})

    loop = g.loop(decay, 1.0, max_iterations=8, record_every=2, id="<u>loop", on_cap="ignore")
    g.output(loss=loop.carry, history=loop.history)
    return g
"""
CONFIG = """
sweep:
  grid: {rate: [0.25, 0.5, .nan], label: ['<a>$x^$', bad]}
  objective: {minimize: loss}
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(project):
    """Importing matplotlib writes files, so it waits until `project` has said where."""
    return import_module("jaxplan.sweep.results.report")


def test_a_report_is_self_contained_and_users_text_stays_text(project, report):
    results = project(EXPERIMENT, CONFIG)()
    page = Page(report.write_report("out").read_text("utf-8"))
    assert not page.tags.keys() & {"script", "i", "a", "u", "link"}
    assert page.tags["svg"] == 1
    for expected in ("<i>name", "<script>alert(1)", "<u>loop", "history.<b>x", "Not drawn: 1"):
        assert expected in page.text
    assert results.best().id[:8] in page.text
    assert f"jax {results.provenance['versions']['jax']}" in page.text
    images = [link.removeprefix("data:image/svg+xml;base64,") for link in page.links]
    plots = [ElementTree.fromstring(base64.b64decode(image, validate=True)) for image in images]
    assert len(plots) == 2

    with Store("out") as store:
        [curve] = report.curves.find_curves(store, results[:1], {"history": 2})["history.<b>x"]
    np.testing.assert_array_equal([curve.passes, curve.values], [[0, 2], [1, 1 / 16]])


def test_a_report_marks_unranked_trials_and_holds_no_secret_or_folder(project, report, tmp_path):
    experiment = EXPERIMENT.replace("(label)", "(label, api_token, owner)").replace(
        '"<script>alert(1)</script>"', 'f"{api_token} of {owner} in {__file__}, /srv/lab/a.csv"'
    )
    project(experiment, CONFIG)("api_token=hunter2", "owner=ada-lovelace")
    text = report.write_report("out").read_text("utf-8")
    for private in ("hunter2", "ada-lovelace", str(tmp_path), tmp_path.name, "/srv/lab"):
        assert private not in text
    for shown in ("${api_token} of ${owner} in e.py, …/a.csv", "label=bad", "'loss' is nan"):
        assert shown in Page(text).text


def test_a_report_needs_no_objective_and_draws_text_as_categories(project, report):
    project(EXPERIMENT, CONFIG)("rate=0.5", "label=$x^$,é\x01", "~sweep.objective")
    page = Page(report.write_report("out").read_text("utf-8"))
    assert "loss against each parameter" in page.text
    plot = ElementTree.fromstring(base64.b64decode(page.links[0].partition(",")[2]))
    assert "$x^$" in plot.itertext()
