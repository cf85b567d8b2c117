"""The bytes of each tag in a graph's JSON of version 1, and in a store of format 1."""

import collections
import dataclasses
import datetime
import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.requests import child_failed
from jaxplan.graph.codec.document import Part
from jaxplan.graph.codec.values import Writer, read_value
from jaxplan.store.files.disk import with_checksum
from jaxplan.store.values.codec import Codec, Unstorable
from jaxplan.store.values.exact import ExactCodec

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Point:
    x: int


# Each value's text in a graph, in a store, and in a journal if that differs. None: it has none.
FROZEN = [
    (lambda: [None, True, "a", 1.5], '[null,true,"a",1.5]', '["list",null,true,"a",1.5]', None),
    (lambda: 2**64, "18446744073709551616", '["int","0x10000000000000000"]', None),
    (lambda: -float("inf"), '{"float":"fff0000000000000"}', '["float","fff0000000000000"]', None),
    (lambda: 1j, '{"complex":[0.0,1.0]}', '["complex",0.0,1.0]', None),
    (lambda: b"ab", '{"bytes":"6162"}', '["bytes","6162"]', None),
    (lambda: (1,), '{"tuple":[1]}', '["tuple",1]', None),
    (lambda: {1}, '{"set":[1]}', '["set",1]', None),
    (lambda: frozenset({1}), '{"frozenset":[1]}', '["frozenset",1]', None),
    (lambda: {1: 2}, '{"dict":[[1,2]]}', '["dict",[1,2]]', None),
    (
        lambda: collections.OrderedDict(a=1),
        '{"OrderedDict":[["a",1]]}',
        '["OrderedDict",["a",1]]',
        None,
    ),
    (
        lambda: collections.Counter("a"),
        None,
        None,
        '["items",["named","collections:Counter"],["dict",["a",1]]]',
    ),
    (lambda: slice(1, 2), '{"slice":[1,2,null]}', None, None),
    (lambda: range(3), None, None, '["range",0,3,1]'),
    (lambda: pathlib.Path("a"), None, '["path","a"]', None),
    (
        lambda: datetime.date(2020, 1, 2),
        None,
        None,
        '["text",["named","datetime:date"],"2020-01-02"]',
    ),
    (
        lambda: functools.partial(abs, 1),
        '{"partial":[{"import":"builtins:abs"},{"tuple":[1]},{"dict":[]}]}',
        None,
        None,
    ),
    (lambda: np.dtype("int8"), '{"dtype":"int8"}', None, None),
    (
        lambda: jp.Status.NAN,
        '{"enum":["jaxplan.core.status:Status",2]}',
        '["enum","jaxplan.core.status:Status",2]',
        '["member",["named","jaxplan.core.status:Status"],2]',
    ),
    (
        lambda: Pair(1, 2),
        '{"namedtuple":["HERE:Pair",[1,2]]}',
        '["namedtuple","HERE:Pair",["a",1],["b",2]]',
        '["fields",["named","HERE:Pair"],["list",1,2]]',
    ),
    (
        lambda: Point(1),
        '{"dataclass":["HERE:Point",{"dict":[["x",1]]}]}',
        None,
        '["object",["named","HERE:Point"],["dict",["x",1]]]',
    ),
    (
        lambda: np.int8(1),
        '{"array":["scalar","int8",[],"AQ=="]}',
        '["array","scalar","|i1",[],"AQ==",null]',
        None,
    ),
    (
        lambda: np.ones(2, np.int8),
        '{"array":["numpy","int8",[2],"AQE="]}',
        '["array","numpy","|i1",[2],"AQE=",null]',
        None,
    ),
    (
        lambda: jnp.ones(1, jnp.int8),
        '{"array":["jax","int8",[1],"AQ=="]}',
        '["array","jax","|i1",[1],"AQ==",null]',
        None,
    ),
    (
        lambda: jnp.asarray(1.0),
        '{"array":["weak","float32",[],"AACAPw=="]}',
        '["array","weak","<f4",[],"AACAPw==",null]',
        None,
    ),
    (
        lambda: jax.random.key(1),
        '{"array":["threefry2x32","uint32",[2],"AAAAAAEAAAA="]}',
        '["array","key:threefry2x32","<u4",[2],"AAAAAAEAAAA=",null]',
        None,
    ),
]


@pytest.mark.parametrize(("make", "graph", "store", "journal"), FROZEN)
def test_values_keep_their_released_bytes(make, graph, store, journal, tmp_path):
    value = make()
    if graph is not None:
        text = graph.replace("HERE", __name__)
        assert json.dumps(Writer("node").value(value), separators=(",", ":")) == text
        assert repr(read_value(Part(json.loads(text), "value"))) == repr(value)
    for codec, text in ((Codec(tmp_path), store), (ExactCodec(tmp_path), journal or store)):
        if text is None:
            with pytest.raises(Unstorable):
                codec.encode(value)
        else:
            blob = with_checksum(text.replace("HERE", __name__).encode())
            assert codec.encode(value) == blob
            assert repr(codec.decode(blob)) == repr(value)


@pytest.mark.parametrize(
    ("origin", "kind"),
    [
        ("jaxplan.core.errors:LoopError", jp.LoopError),
        ("jaxplan.store.codec:Unstorable", Unstorable),
        ("jaxplan.control.setting:UnknownBackend", jp.GraphError),
    ],
)
def test_an_error_from_an_earlier_release_loads(origin, kind, tmp_path):
    args = ["tuple", "it failed.\n  Retry."]
    form = ["error", ["named", origin], args, ["dict", ["node", "n"], ["args", args]]]
    error = ExactCodec(tmp_path).decode(with_checksum(json.dumps(form).encode()))
    assert isinstance(error, kind)
    assert (error.problem, error.remedy, error.node) == (args[1], None, "n")


@pytest.mark.parametrize("attachment", [None, object()], ids=["whole", "unstorable"])
def test_a_wrapped_and_recorded_error_keeps_its_remedy_apart(attachment, tmp_path):
    error = child_failed("parent", 2, jp.LoopError("it failed.", "Retry."))
    error.attachment = attachment
    codec = ExactCodec(tmp_path)
    back = codec.decode(codec.encode(error))
    assert (back.problem, back.remedy) == ("child 2 of node 'parent' failed: it failed.", "Retry.")
    assert str(back) == str(error)
