from steadfuse.formatting import replace_unprintable


def test_replace_unprintable_truncates_and_keeps_unicode():
    assert replace_unprintable("5 °C\n\x1b[31m and more", 10) == "5 °C??[31m"
