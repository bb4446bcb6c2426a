"""The single-pass selection of JSON records."""

import jmespath
from hypothesis import given
from hypothesis import strategies as st

from steadfuse_edge.gateway.formats.json_selector import RecordSelector


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.sampled_from([0, 1, True, "x", None, [1]])) | st.none()))
def test_record_selector_matches_jmespath(records):
    conditions = ["a == `1`", "a == `true`", "a == 'x' && b == `0`", "a == `null`", "b && a == `0`"]
    paths = [f"list[?{condition}]" for condition in conditions]
    selected = dict(RecordSelector(paths).select_records({"list": records}))
    assert [selected.get(index, []) for index in range(len(paths))] == [
        jmespath.search(path, {"list": records}) for path in paths
    ]
