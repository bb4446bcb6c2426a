"""The validation of `[[sources]]` in the config."""

import pytest

from steadfuse.config.loader import load_config
from steadfuse.errors import SteadfuseError


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('topic = "a"\nvalue = "a:b"', "line 4: sources.0.value: this is not JMESPath"),
        ('topic = "a/#/b"', "line 3: sources.0.topic: \\+ stands for a whole level"),
        ('topic = "a"\ntimezone = "Berlin"', "no zone like"),
        ('topic = "a"\nformat = "senml"\nvalue = "v"', "value does not apply to the format senml"),
        ('topic = "spBv1.0/a/#"\nformat = "sparkplug"', "a Sparkplug topic is"),
    ],
)
def test_invalid_source_config_is_reported(tmp_path, lines, message):
    (tmp_path / "plant.toml").write_text(f'[[sources]]\nsensor = "p"\n{lines}\n')
    with pytest.raises(SteadfuseError, match=message):
        load_config(tmp_path / "plant.toml")
