"""Keeps a flood on one asset's topics, or too large a fleet, from starving every asset.

All assets share one connection, so dropping a flood's messages on arrival would still leave all others queued behind
them. The broker has to drop them, and it does once the service is no longer subscribed.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

from paho.mqtt.matcher import MQTTMatcher

from steadfuse_services.runtime.mqtt.admission_control import AdmissionControl

MAX_MESSAGES_PER_S = 5000  # under one filter
BUCKET_CAPACITY = 2500  # tokens; a small message costs one
# A slow host never reads `MAX_MESSAGES_PER_S`, so a lower limit applies once a backlog has lasted this long.
BACKLOG_THRESHOLD_S = 0.5
MAX_BACKLOG_MESSAGES_PER_S = 500
BYTES_PER_TOKEN = 4096  # a large message counts as several
MAX_MESSAGE_TOKENS = 500  # so that one message alone is never a flood
RESUME_TOKENS = 250  # the burst that is allowed right after a pause
MIN_PAUSE_S = 2.0
MAX_PAUSE_S = 30.0
QUIET_TOPICS_FRACTION = 0.1
LOW_TOKEN_THRESHOLD = 0.8 * BUCKET_CAPACITY  # with fewer tokens, a flood may be building up
MAX_TRACKED_TOPICS = 1000  # under one filter

Resubscribe = Callable[[Sequence[str], Sequence[str]], None]  # the filters to add, and those to drop


class TokenBucket:
    """The rate limit of one topic filter. Times are seconds on a monotonic clock."""

    def __init__(self, topic_filter: str) -> None:
        self.topic_filter = topic_filter
        self.subscribed_filters = {topic_filter}
        self.tokens = float(BUCKET_CAPACITY)
        self.refill_time_s = 0.0
        self.tokens_by_topic: dict[str, float] = {}  # consumed since the bucket was last full
        self.pause_s = 0.0
        self.resume_time_s = -MAX_PAUSE_S

    def consume_tokens(self, topic: str, token_count: float, tokens_per_s: int, now_s: float) -> bool:
        """Refill the bucket, take `token_count` tokens for `topic`, and return whether there were enough."""
        self.tokens = self.tokens + (now_s - self.refill_time_s) * tokens_per_s
        self.refill_time_s = now_s
        if self.tokens >= BUCKET_CAPACITY:
            self.tokens = BUCKET_CAPACITY
            if len(self.tokens_by_topic) >= MAX_TRACKED_TOPICS:
                self.tokens_by_topic = {}
        if topic in self.tokens_by_topic or len(self.tokens_by_topic) < MAX_TRACKED_TOPICS:
            self.tokens_by_topic[topic] = (
                token_count if self.tokens == BUCKET_CAPACITY else self.tokens_by_topic.get(topic, 0) + token_count
            )
        self.tokens -= token_count
        return self.tokens >= 0

    def find_quiet_topics(self) -> set[str]:
        """Return the quietest topics, which together consumed at most `QUIET_TOPICS_FRACTION` of the tokens."""
        sorted_topics = sorted(self.tokens_by_topic, key=self.tokens_by_topic.__getitem__)
        cumulative_tokens = accumulate(map(self.tokens_by_topic.__getitem__, sorted_topics))
        max_tokens = QUIET_TOPICS_FRACTION * sum(self.tokens_by_topic.values())
        return {topic for topic, total in zip(sorted_topics, cumulative_tokens, strict=True) if total <= max_tokens}


class RateLimiter:
    """Under overload, the last of `filters` are paused first. `on_error` receives an error's kind and text."""

    def __init__(
        self, filters: Sequence[str], period_s: float, resubscribe: Resubscribe, on_error: Callable[[str, str], None]
    ) -> None:
        self._resubscribe = resubscribe
        self._on_error = on_error
        self._buckets = [TokenBucket(topic_filter) for topic_filter in dict.fromkeys(filters)]
        self._admission_control = AdmissionControl(len(self._buckets), period_s)
        self._admitted_count = len(self._buckets)
        self._paused_buckets: set[TokenBucket] = set()
        self._messages_per_s = MAX_MESSAGES_PER_S
        self._last_caught_up_s = math.inf
        matcher = MQTTMatcher()  # type: ignore[no-untyped-call]
        for bucket in self._buckets:
            matcher[bucket.topic_filter] = bucket
        self._find_bucket = lru_cache(maxsize=16384)(lambda topic: next(matcher.iter_match(topic), None))  # type: ignore[no-untyped-call]

    def admit_message(self, topic: str, size_bytes: int, now_s: float) -> bool:
        bucket: TokenBucket | None = self._find_bucket(topic)
        if bucket is None:
            return True
        if not bucket.subscribed_filters or (bucket in self._paused_buckets and topic not in bucket.subscribed_filters):
            return False  # the message was in transit when its topic was paused
        if bucket.consume_tokens(
            topic, min(1 + size_bytes / BYTES_PER_TOKEN, MAX_MESSAGE_TOKENS), self._messages_per_s, now_s
        ):
            return True
        is_repeated = now_s < bucket.resume_time_s + MAX_PAUSE_S
        bucket.pause_s = min(2 * bucket.pause_s, MAX_PAUSE_S) if is_repeated else MIN_PAUSE_S
        bucket.resume_time_s = now_s + bucket.pause_s
        quiet_topics = bucket.find_quiet_topics()
        self._set_filters(
            bucket, quiet_topics & bucket.subscribed_filters if bucket in self._paused_buckets else quiet_topics, now_s
        )
        self._paused_buckets.add(bucket)
        self._on_error(
            "flood",
            f"over {self._messages_per_s} messages a second on {bucket.topic_filter}; the busiest topics are paused",
        )
        return False

    def poll(self, now_s: float, is_caught_up: bool) -> None:
        """Resume and pause subscriptions. `is_caught_up` is true if no message is waiting to be read."""
        self._last_caught_up_s = now_s if is_caught_up else min(self._last_caught_up_s, now_s)
        self._messages_per_s = (
            MAX_BACKLOG_MESSAGES_PER_S if now_s - self._last_caught_up_s > BACKLOG_THRESHOLD_S else MAX_MESSAGES_PER_S
        )
        for bucket in [bucket for bucket in self._paused_buckets if bucket.resume_time_s <= now_s]:
            self._paused_buckets.remove(bucket)
            self._set_filters(bucket, {bucket.topic_filter}, now_s)
        # A flood's backlog must not exclude another asset.
        self._admission_control.poll(now_s, is_caught_up or self._is_flooded(now_s))
        if self._admission_control.admitted_count != self._admitted_count:
            self._set_admitted_count(self._admission_control.admitted_count)

    def reset_subscriptions(self) -> None:
        """Call this on a new connection, which subscribes to every filter."""
        for bucket in self._buckets:
            bucket.subscribed_filters = {bucket.topic_filter}
        self._paused_buckets.clear()
        self._admitted_count = len(self._buckets)

    def _is_flooded(self, now_s: float) -> bool:
        recent_buckets = (bucket for bucket in self._buckets if now_s - bucket.refill_time_s < BACKLOG_THRESHOLD_S)
        return bool(self._paused_buckets) or any(bucket.tokens < LOW_TOKEN_THRESHOLD for bucket in recent_buckets)

    def _set_admitted_count(self, admitted_count: int) -> None:
        resumed_buckets = self._buckets[self._admitted_count : admitted_count]
        excluded_buckets = self._buckets[admitted_count : self._admitted_count]
        self._resubscribe(
            [bucket.topic_filter for bucket in resumed_buckets],
            [name for bucket in excluded_buckets for name in sorted(bucket.subscribed_filters)],
        )
        for bucket in resumed_buckets:
            bucket.subscribed_filters = {bucket.topic_filter}
        for bucket in excluded_buckets:
            bucket.subscribed_filters = set()
        self._admitted_count = admitted_count
        if excluded_buckets:
            description = f"the last {len(self._buckets) - admitted_count} of its {len(self._buckets)} subscriptions"
            self._on_error(
                "backlog",
                f"the service is overloaded, and pauses {description}, from {excluded_buckets[0].topic_filter} on",
            )

    def _set_filters(self, bucket: TokenBucket, filters: set[str], now_s: float) -> None:
        self._resubscribe(sorted(filters - bucket.subscribed_filters), sorted(bucket.subscribed_filters - filters))
        bucket.subscribed_filters = filters
        bucket.tokens = RESUME_TOKENS
        bucket.refill_time_s = now_s
        bucket.tokens_by_topic = dict.fromkeys(bucket.tokens_by_topic, 0.0)
