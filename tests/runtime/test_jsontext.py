import json
import random
import tracemalloc

import pytest

from solace_agent_mesh_langgraph import jsontext
from solace_agent_mesh_langgraph.protocol.jsonrpc import RpcError, read_call
from solace_agent_mesh_langgraph.protocol.parts import read_parts


def drawn(draw, depth=0):
    """A value, and how many values it holds."""
    kind = draw.choice("snld" if depth < 4 else "sn")
    if kind in "sn":
        text = "".join(draw.choices('[]{},:"\\é ', k=draw.randrange(9)))
        return text if kind == "s" else draw.random(), 0
    items = [drawn(draw, depth + 1) for _ in range(draw.randrange(5))]
    values, count = [value for value, _ in items], sum(1 + inside for _, inside in items)
    return values if kind == "l" else {f'"[{n},': v for n, v in enumerate(values)}, count


@pytest.mark.parametrize("seed", range(3))
def test_values_are_counted_exactly_whatever_the_strings_hold(seed):
    draw = random.Random(seed)
    for value, count in (drawn(draw) for _ in range(300)):
        text = json.dumps(value, indent=draw.choice([None, 1]))
        if count:
            assert jsontext.parse(text, count) == value
            with pytest.raises(jsontext.BeyondLimit):
                jsontext.parse(text, count - 1)


@pytest.mark.parametrize("item", ["[]", "{}", "0", '""'])
def test_millions_of_values_are_refused_before_they_are_built(item):
    data = ",".join([item] * 3_000_000)
    payload = f'{{"jsonrpc":"2.0","id":"a","method":"m","params":{{"data":[{data}]}}}}'.encode()
    tracemalloc.start()
    with pytest.raises(RpcError, match="more than 1,000,000 values") as refusal:
        read_call(payload, 10_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refusal.value.rpc_id == "a" and peak < 7 * len(payload)


@pytest.mark.parametrize("count", [1, 199, 200, 201, 1000])
def test_values_beside_an_upload_are_counted_exactly(count):
    text = json.dumps(["A" * 200_000, *range(count)])
    assert len(jsontext.parse(text, count + 1)) == count + 1
    with pytest.raises(jsontext.BeyondLimit):
        jsontext.parse(text, count)
    with pytest.raises(jsontext.TooDeep):
        jsontext.parse("[" * jsontext.MAX_DEPTH + text + "]" * jsontext.MAX_DEPTH)


@pytest.mark.parametrize("encoded", ["+/+/YQ==", "-_-_YQ", "+/-_YQ==", "+/+/\nYQ==\n", "+/+/YR=="])
def test_every_spelling_of_base64_is_read(encoded):
    assert read_parts([{"raw": encoded}]).files[0].content == b"\xfb\xff\xbfa"


@pytest.mark.parametrize("encoded", ["Y", "YW!j", "é", "\ud800"])
def test_what_is_not_base64_is_refused(encoded):
    with pytest.raises(ValueError, match="raw is not base64"):
        read_parts([{"raw": encoded}])


def test_a_long_csv_in_one_string_is_one_value():
    assert len(jsontext.parse(json.dumps(["1,2,3\n" * 1_000_000]))) == 1


def test_the_footprint_is_near_what_parsing_takes():
    text = json.dumps([{"id": 1000 + n, "tags": [f"tag {n}"]} for n in range(5000)])
    tracemalloc.start()
    value = jsontext.parse(text)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert taken > 5 * len(text) and 0.8 < jsontext.footprint(value) / taken < 1.3


@pytest.mark.parametrize("odd", [2**70, 1e-320, -0.0, "\x00\u2028é😀", "lone \ud800"])
def test_encoding_changes_no_value(odd):
    value = {"values": [odd, None, True]}
    assert repr(jsontext.parse(jsontext.encode(value, "surrogatepass"))) == repr(value)
