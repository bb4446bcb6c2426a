from contextlib import closing

import pytest

from tests.support.containers import ComposeStack, get_fused_statuses
from tests.support.live_servers import wait_until


@pytest.fixture(scope="module")
def demo_stack():
    """The stack that `docker compose up` starts in a fresh clone."""
    with closing(ComposeStack()) as stack:
        stack.start_containers()
        client = stack.connect_client()
        wait_until(lambda: get_fused_statuses(client, 0), "the first estimate", 120)
        stack.wait_until_healthy()
        yield stack


@pytest.fixture
def demo(demo_stack):
    with demo_stack.use_in_test():
        yield demo_stack
