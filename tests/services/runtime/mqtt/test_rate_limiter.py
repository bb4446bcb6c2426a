from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfuse_services.runtime.mqtt.rate_limiter import (
    BUCKET_CAPACITY,
    MAX_MESSAGES_PER_S,
    MAX_PAUSE_S,
    MAX_TRACKED_TOPICS,
    RateLimiter,
)


class FakeBroker:
    """Delivers only what the rate limiter is subscribed to."""

    def __init__(self, filters=("a/+", "b/+"), period_s=0.1):
        self.filters = {*filters}
        self.errors = []
        self.now_s = 100.0
        self.delivered_count = 0
        self.rate_limiter = RateLimiter(
            filters, period_s, self.resubscribe, lambda _kind, line: self.errors.append(line)
        )

    def resubscribe(self, added, dropped):
        self.filters = (self.filters | {*added}) - {*dropped}

    def send_message(self, topic, delay_s=0.0, size_bytes=100, is_caught_up=True):
        self.now_s += delay_s
        self.rate_limiter.poll(self.now_s, is_caught_up)
        if not {topic, f"{topic[0]}/+"} & self.filters:
            return False
        self.delivered_count += 1
        return self.rate_limiter.admit_message(topic, size_bytes, self.now_s)


def test_limit_rate_backlog_and_large_message_are_admitted():
    broker = FakeBroker()
    assert all(broker.send_message("a/x", 1.03 / MAX_MESSAGES_PER_S) for _ in range(3 * MAX_MESSAGES_PER_S))
    assert all(broker.send_message("b/x") for _ in range(BUCKET_CAPACITY * 9 // 10))
    assert broker.send_message("b/x", 1, size_bytes=16 << 20)
    assert not broker.errors


@given(st.sampled_from([1, 2, 30]), st.sampled_from([100, 1 << 20]))
def test_flooded_topics_are_unsubscribed_and_others_kept(topic_count, size_bytes):
    broker = FakeBroker()
    assert broker.send_message("a/slow")
    for index in range(6000):
        broker.send_message(f"a/{index % topic_count}", 1e-5, size_bytes)
    assert broker.delivered_count < 1.3 * BUCKET_CAPACITY
    assert broker.send_message("b/x") and broker.send_message("a/slow")
    assert broker.send_message("a/0", MAX_PAUSE_S)
    assert broker.filters == {"a/+", "b/+"}


def test_slow_host_pauses_only_flooded_asset():
    broker = FakeBroker()
    for index in range(10_000):  # 2,000 a second, 40 of them from b
        topic = "a/x" if index % 50 else "b/x"
        assert broker.send_message(topic, 0.0005, is_caught_up=False) or topic == "a/x"
    assert broker.errors and all("a/+" in line for line in broker.errors)


def test_pause_grows_while_flood_lasts():
    broker = FakeBroker()
    for _ in range(1200):  # two minutes
        broker.now_s += 0.1
        while broker.send_message("a/x"):
            pass
    assert broker.delivered_count < 2 * BUCKET_CAPACITY + 2000
    assert 5 <= len(broker.errors) <= 9


def test_second_flood_does_not_resume_first():
    broker = FakeBroker()
    broker.send_message("a/second")
    for topic in ("a/first", "a/second"):
        while broker.send_message(topic):
            pass
    assert broker.filters == {"b/+"}


def test_tracked_topics_are_bounded():
    broker = FakeBroker()
    for index in range(10 * MAX_TRACKED_TOPICS):
        broker.send_message(f"a/{index}")
    assert "a/+" not in broker.filters and len(broker.filters) < MAX_TRACKED_TOPICS / 5


class FakeFleetBroker(FakeBroker):
    """Forty assets that each send one message a tick, to a service that reads them in order."""

    def __init__(self, period_s=0.1):
        super().__init__([f"{asset}/+" for asset in range(40)], period_s)
        self.period_s = period_s
        self.next_tick_s = self.now_s
        self.queue = deque()

    def measure_timely_fractions(self, duration_s, load):
        """Return the fraction of each asset's ticks that is read in time. At a `load` of 1, a tick takes its period."""
        end_s = self.now_s + duration_s
        timely = Counter()
        while self.now_s < end_s:
            while self.next_tick_s <= self.now_s:
                self.queue += [(self.next_tick_s, asset) for asset in range(40) if f"{asset}/+" in self.filters]
                self.next_tick_s += self.period_s
            if self.queue:
                sent_s, asset = self.queue.popleft()
                is_admitted = self.rate_limiter.admit_message(f"{asset}/x", 100, self.now_s)
                self.now_s += load * self.period_s / (40 if is_admitted else 100)
                timely[asset] += is_admitted and self.now_s - sent_s < 2.5 * self.period_s
            else:
                self.now_s = self.next_tick_s
            self.rate_limiter.poll(self.now_s, is_caught_up=not self.queue)
        return [timely[asset] * self.period_s / duration_s for asset in range(40)]


@pytest.mark.parametrize("load", [1.1, 2, 4])
def test_overload_keeps_first_assets_timely_and_recovers(load):
    fleet = FakeFleetBroker()
    fleet.measure_timely_fractions(20, load)
    timely = fleet.measure_timely_fractions(120, load)
    assert min(timely[: int(0.5 * 40 / load)]) > 0.8
    assert sum(timely) > 0.6 * 40 / load
    assert "of its 40 subscriptions" in fleet.errors[0]
    fleet.measure_timely_fractions(30, 0.5)
    assert min(fleet.measure_timely_fractions(5, 0.5)) > 0.95


def test_all_assets_recover_after_stall_near_capacity():
    fleet = FakeFleetBroker()
    fleet.measure_timely_fractions(1, 0.9)
    fleet.now_s += 5  # which would take 45 s to work off
    fleet.measure_timely_fractions(5, 0.9)
    assert min(fleet.measure_timely_fractions(5, 0.9)) > 0.95


def test_slow_plant_may_take_most_of_period_to_read_tick():
    fleet = FakeFleetBroker(period_s=4)
    assert min(fleet.measure_timely_fractions(400, 0.9)) > 0.95
    assert not fleet.errors
