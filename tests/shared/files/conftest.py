import pytest

from steadfuse.files import ReadOptions, read_recording


@pytest.fixture
def read_content(tmp_path):
    """Return a function that reads text or bytes as a file."""

    def read_content(content, **options):
        path = tmp_path / "export [1].csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_recording(path, ReadOptions(**options))

    return read_content


@pytest.fixture
def read_values(read_content):
    """Return a function that reads each sensor's values, with None for an invalid one."""

    def read_values(content, **options):
        return {
            name: [None if value != value else value for value in signal.value.tolist()]
            for name, signal in read_content(content, **options).items()
        }

    return read_values
