import base64
from collections import Counter
from html.parser import HTMLParser
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store.checkpoints import State, StoreKeeper
from jaxplan.store.sweeps import AskedTrials, ParamColumn, SweepFolder
from jaxplan.sweep.results.trial import short_code
from jaxplan.sweep.run.record import provenance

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
        self.rows, self.captions, self._open = [], [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self._open = tag
        self.rows += [[]] * (tag == "tr")
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
        if self._open in ("td", "th"):
            self.rows[-1].append(data)
        elif self._open == "figcaption":
            self.captions.append(data)

    def plot(self, caption):
        """The texts in a plot."""
        image = base64.b64decode(self.links[self.captions.index(caption)].partition(",")[2])
        return {text.strip() for text in ElementTree.fromstring(image).itertext()}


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

    [curve] = report.curves.find_curves({0: results[0]}, {"history": 2})["history.<b>x"]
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


def start(folder, params, seeds, code="first", **settings):
    """Records a run, and gives its number and its trials' ids."""
    rows = np.arange(len(seeds))
    settings = {
        "name": "study",
        "experiment": "e.py:build",
        "config": "c.yaml",
        "overrides": [],
        "working_folder": str(folder.folder.parent),
        "objective": {"minimize": "loss", "over_seeds": "mean"},
        "trials": len(rows),
        "code": {"experiment": code, "graphs": {"graph": code}, "files": {}},
        "provenance": provenance("float32", folder.folder),
        "plan": "",
        "picture": None,
        "histories": {},
        "ray": None,
    } | settings
    ids = [f"{code}{row}" for row in rows]
    trials = AskedTrials(rows, ids, seeds, params, ParamColumn([code], 0 * rows, {}))
    return folder.start_run(settings, trials, code), ids


def start_grid(folder, arms=("_a", "<b>"), **settings):
    """Two arms of three seeds."""
    rows = np.arange(6)
    return start(folder, {"arm": ParamColumn(list(arms), rows // 3, {})}, rows % 3, **settings)


def record(folder, id, values):
    records = {"pass": np.arange(len(values)), "loss": np.array(values, float)}
    StoreKeeper(folder.store).save([State(id, "fit", len(values), 0, records)])


@pytest.fixture
def drawn(report, monkeypatch):
    """The axes of each plot that is made."""
    made, image = [], report.plots.image
    monkeypatch.setattr(report.plots, "image", lambda axes: made.append(axes) or image(axes))
    return made


def test_seeds_show_as_bars_and_bands_and_weights_do_not_show(report, drawn):
    losses = np.array([1.0, 2, 3, 4, 6, 8])
    outputs = {"loss": losses, "end": np.ones(6, np.int32), "model": {"w": np.full((6, 20), 77.25)}}
    outputs["matrix"] = np.ones((6, 10, 10))
    with SweepFolder("out", True) as folder:
        number, ids = start_grid(folder, statuses={short_code("first"): ["end"]})
        folder.save_completed(ids, outputs, number)
        for id, loss in zip(ids, losses, strict=True):
            record(folder, id, [10, loss])
    page = Page(report.write_report("out").read_text("utf-8"))
    assert page.rows[:3] == [
        ["id", "arm", "seed", "mean loss", "deviation", "loss", "end"],
        ["first0", "_a", "0", "2", "1", "1", "CAPPED"],
        ["first3", "<b>", "0", "6", "2", "4", "CAPPED"],
    ]
    assert ["<b>", "loss", "3", "6", "2", "4", "6", "8"] in page.rows
    assert ["end", "CAPPED in 6"] in page.rows
    assert page.captions == ["loss against arm", "fit: loss, by arm"]
    assert {"arm", "_a", "<b>"} <= page.plot("fit: loss, by arm")
    assert "model" not in page.text

    scatter, curves = drawn
    bars = [list(line.get_ydata()) for line in scatter.lines if line.get_marker() == "_"]
    assert bars == [[1, 3], [4, 8]]
    means = [line for line in curves.lines if line.get_marker() != "*"]
    assert [list(line.get_ydata()) for line in means] == [[10, 2], [10, 6]]
    assert tuple(means[0].get_color()) != tuple(means[1].get_color())
    bands = [set(band.get_paths()[0].vertices[:, 1]) for band in curves.collections]
    assert bands == [{10, 1, 3}, {10, 4, 8}]


def test_long_labels_keep_the_part_that_differs(report):
    with SweepFolder("out", True) as folder:
        number, ids = start_grid(folder, [f"data/cifar{n}-train-split.npz" for n in (10, 100)])
        folder.save_completed(ids, {"loss": np.arange(6.0)}, number)
    page = Page(report.write_report("out").read_text("utf-8"))
    assert {"…cifar10…", "…cifar100…"} <= page.plot("loss against arm")


def test_an_ensemble_has_histograms_of_all_draws_and_a_sample_of_dots(report, drawn):
    count, same = 20_000, np.zeros(20_000, int)
    rate, gain = np.random.default_rng(0).uniform(1, 2, (2, count))
    params = {"rate": ParamColumn([0.0], same, {(): rate})}
    params["gain"] = ParamColumn([0.0], same, {(): gain})
    peak = np.concatenate([[np.nan, 1e9], (rate * gain)[2:] - 2])
    with SweepFolder("out", True) as folder:
        number, ids = start(folder, params, same, objective=None, drawn=["rate", "gain"])
        folder.save_completed(ids, {"steps": np.arange(count) % 4, "peak": peak}, number)
    file = report.write_report("out")
    page = Page(file.read_text("utf-8"))
    assert file.stat().st_size < 1_000_000
    assert page.captions[:2] == ["steps", "peak (1 left out)"]
    assert ["steps", "20,000", "1.5"] in [row[:3] for row in page.rows]
    assert "gain" in page.plot("steps against rate")

    steps, peaks, scatter, _ = drawn
    assert steps.patches[0].get_data().values.tolist() == [count // 4] * 4
    assert peaks.patches[0].get_data().values.sum() == count - 2
    assert peaks.get_title("right").startswith("1 not drawn")
    assert len(scatter.collections[0].get_offsets()) == 4000


def test_all_runs_are_listed_and_older_code_is_marked_and_not_ranked(report):
    with SweepFolder("out", True) as folder:
        for code, shift in (("old", 0), ("new", 10)):
            number, ids = start_grid(folder, code=code)
            folder.save_completed(ids, {"loss": np.arange(6.0) + shift}, number)
    assert "old0" not in report.write_report("out").read_text("utf-8")
    page = Page(report.write_report("out", all_runs=True).read_text("utf-8"))
    old, *_, new = (trial.code for trial in jp.load("out", all_runs=True))
    runs = [[number, *rest] for number, _, *rest in page.rows[1:3]]
    assert runs == [["2", new, "6", "10"], ["1", old, "6", "0", "older code"]]
    assert page.rows[3][:3] == ["id", "run", "code"]
    assert page.rows[4][:3] == ["new0", "2", new]
    ranked, _, older = page.text.partition("Trials of older code")
    assert "old0" in older
    assert "old0" not in ranked
    assert "Unranked" not in page.text


def test_running_trials_of_a_shard_are_listed_with_their_curves_so_far(report, drawn):
    with SweepFolder("out", True, (0, 1)) as folder:
        _, ids = start_grid(folder)
        assert "6unfinished" in Page(report.write_report("out").read_text("utf-8")).text
        folder.note_running({"batch": ids[2:4]})
        record(folder, ids[2], [4, 2, 0.5])
        page = Page(report.write_report("out", running=True).read_text("utf-8"))
    assert page.rows[1:3] == [
        ["first2", "arm=_a, seed=2", "fit: pass 2, loss 0.5"],
        ["first3", "arm=<b>, seed=0", "none yet"],
    ]
    assert "2running4unfinished" in page.text
    [[line]] = (axes.lines for axes in drawn)
    assert (list(line.get_ydata()), line.get_linestyle()) == ([4, 2, 0.5], "--")
