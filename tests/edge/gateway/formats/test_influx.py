"""The parser of the InfluxDB line protocol."""

from hypothesis import given
from hypothesis import strategies as st

from steadfuse_edge.gateway.formats.influx import parse_line_protocol

TEXT = st.text('ab ,="é', min_size=1, max_size=5)


@given(st.dictionaries(TEXT, TEXT, max_size=3), st.dictionaries(TEXT, st.text('a ,="\\\n'), min_size=1, max_size=3))
def test_line_protocol_parses_escapes(tags, fields):
    def escape_key(text):
        return text.translate({ord(char): f"\\{char}" for char in " ,="})

    def quote_string(text):
        return '"' + text.translate({ord(char): f"\\{char}" for char in '"\\'}) + '"'

    line = "".join(["m", *(f",{escape_key(k)}={escape_key(v)}" for k, v in tags.items())])
    line += " " + ",".join(f"{escape_key(k)}={quote_string(v)}" for k, v in fields.items()) + " 5\n"
    assert list(parse_line_protocol(2 * line.encode())) == 2 * [("m", tags, fields, "5")]
