"""Selects the topic filters that a service subscribes to, and those that belong in a persistent session."""

from collections.abc import Sequence
from typing import TypeVar

from steadfuse import topics
from steadfuse.topics import Role, Topic
from steadfuse_services.runtime.service import ServiceContext

Item = TypeVar("Item")
Subscription = tuple[str, int]  # a topic filter and its QoS
# RabbitMQ writes a binding to disk for each filter, and meanwhile delivers nothing and answers no ping.
MAX_BATCH_SIZE = 20


def get_filters(topic: Topic, context: ServiceContext) -> list[str]:
    """Return the filters for `topic`, exact if it is retained: RabbitMQ sends no retained message to a wildcard."""
    config = context.config
    if topic is topics.FAULT and config.model:
        return [
            topic.format_name(asset, sensor)
            for asset in context.assets
            for sensor in context.model.description.sensor_names
        ]
    if topic is topics.STORAGE:
        return [topic.format_name(asset, role) for asset in context.assets for role in topic.writers]
    if topic is topics.CATALOGUE and config.model:
        return [topic.format_name(context.model.id)]
    if topic is topics.GROUP_ROLLOUT:
        shards = config.model_copy(update={"shard": None}).split_by_shard(Role.FUSION)
        return [
            topic.format_name(shard.get_service_name(Role.FUSION), ServiceContext(shard, context.error_log).group_id)
            for shard in shards
        ]
    if topic in (topics.GROUP_PRESENCE, topics.HEARTBEAT):
        return [topic.format_name()]
    return topic.get_filters(context.assets, context.group_id)


def split_subscriptions(subscriptions: Sequence[Subscription]) -> tuple[list[Subscription], list[Subscription]]:
    """Return the `subscriptions` for a persistent session, and the others.

    A session is for QoS 1 messages that are not retained. The broker sends retained ones again on subscription.
    """
    persistent: list[Subscription] = []
    transient: list[Subscription] = []
    for topic_filter, qos in subscriptions:
        (persistent if qos and not _is_retained(topic_filter) else transient).append((topic_filter, qos))
    return persistent, transient


def defer_retained(subscriptions: Sequence[Subscription]) -> tuple[list[Subscription], list[Subscription]]:
    """Return the `subscriptions` to make before going online, and those that can follow without losing a message.

    The latter are the assets' retained topics, of which a fleet has thousands.
    """
    immediate: list[Subscription] = []
    deferred: list[Subscription] = []
    for topic_filter, qos in subscriptions:
        matched = topics.match_topic(topic_filter)
        is_deferred = matched and matched[0].is_retained and "<asset>" in matched[0].levels
        (deferred if is_deferred else immediate).append((topic_filter, qos))
    return immediate, deferred


def split_into_batches(items: Sequence[Item]) -> list[list[Item]]:
    return [list(items[start : start + MAX_BATCH_SIZE]) for start in range(0, len(items), MAX_BATCH_SIZE)]


def downgrade_refused(subscriptions: Sequence[Subscription], reasons: Sequence[object]) -> list[Subscription]:
    """Return the refused QoS 1 subscriptions with QoS 0. By default NATS grants only 63 with QoS 1 to a client."""
    answers = zip(subscriptions, reasons, strict=False)
    return [(name, 0) for (name, qos), reason in answers if qos and getattr(reason, "is_failure", False)]


def _is_retained(topic_filter: str) -> bool:
    matched = topics.match_topic(topic_filter)
    return matched is not None and matched[0].is_retained
