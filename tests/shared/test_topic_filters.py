"""The matching of MQTT topic filters."""

from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from steadfuse.topic_filters import matches_filter


@given(
    st.lists(st.sampled_from(["a", "b", "+", ""]), min_size=1, max_size=3), st.booleans(), st.text("ab/$", max_size=5)
)
def test_filters_match_as_in_paho(levels, has_wildcard, topic):
    topic_filter = "/".join(levels + ["#"] * has_wildcard)
    assert not topic_filter or matches_filter(topic_filter, topic) == topic_matches_sub(topic_filter, topic)
