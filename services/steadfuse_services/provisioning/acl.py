"""The access control lists of each broker, derived from the topic table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.config.sources import SourceConfig
from steadfuse.errors import SteadfuseError
from steadfuse.topic_filters import matches_filter
from steadfuse.topics import TOPICS, Role, Topic

ANONYMOUS = ""
BROKER_METRICS_FILTER = "$SYS/broker/#"
EDGE_ROLES = tuple(role for role in topics.SERVICE_ROLES if role not in topics.CLOUD_ROLES)
HEALTH_CHECK = "_health_check"  # a login with no rights; no name under [access] can begin with an underscore
UNATTRIBUTED_TOPICS = (topics.OPERATOR, topics.SETPOINT)  # their names do not identify the publisher


class AclGrant(NamedTuple):
    read_filters: list[str]
    write_filters: list[str]


def build_role_grant(role: Role, *names: str) -> AclGrant:
    """Return the grant for the topics of `role`, narrowed to the topic levels `names` if those are given."""
    candidate_topics = [topic for topic in TOPICS if topic is not topics.REBIRTH]  # REBIRTH is granted per node.
    return AclGrant(
        [topic.format_name(*names) for topic in candidate_topics if role in topic.readers],
        [topic.format_name(*names) for topic in candidate_topics if role in topic.writers],
    )


def _build_login_grant(role: Role, login: str) -> AclGrant:
    """Return the grant of `role`, in which a `<login>` or `<role>` level may be written only as `login`."""
    own_filters = {}
    for topic in TOPICS:
        levels = zip(topic.levels, topic.format_name().split("/"), strict=True)
        own_filters[topic.format_name()] = "/".join(
            login if pattern in ("<login>", "<role>") else level for pattern, level in levels
        )
    read_filters, write_filters = build_role_grant(role)
    return AclGrant(read_filters, [own_filters[name] for name in write_filters])


def _build_operator_grant(login: str) -> AclGrant:
    return _build_login_grant(Role.OPERATOR, login)._replace(
        read_filters=[*build_role_grant(Role.VIEWER).read_filters, BROKER_METRICS_FILTER]
    )


def _list_bound_sources(config: Config) -> list[SourceConfig]:
    return [bound_source for source in config.sources for _, bound_source in source.bind_assets(config.assets)]


def _build_remote_grants(config: Config) -> dict[str, AclGrant]:
    """Return the grants, by user name, of the clients that may log in from another host."""
    viewer = build_role_grant(Role.VIEWER)
    grants: dict[str, AclGrant] = dict.fromkeys((Role.VIEWER, *config.access.viewers), viewer)
    grants |= {login: _build_operator_grant(login) for login in (Role.OPERATOR, *config.access.operators)}
    for name, device in config.access.devices.items():
        if unknown_assets := [asset for asset in device.assets if asset not in config.assets]:
            raise SteadfuseError(f"access.devices.{name}: {unknown_assets[0]!r} is not among the config's assets")
        grant = AclGrant([], [*device.topics])
        grants[name] = grant
        for asset_grant in (build_role_grant(Role.DEVICE, asset) for asset in device.assets):
            grant.read_filters.extend(asset_grant.read_filters)
            grant.write_filters.extend(asset_grant.write_filters)
        for source in _list_bound_sources(config):
            if source.sparkplug_node and any(matches_filter(name, source.topic) for name in device.topics):
                grant.read_filters.append(topics.REBIRTH.format_name(*source.sparkplug_node))
    return grants


def _build_service_grant(config: Config, role: Role) -> AclGrant:
    """Return the grant of the service `role`, which may publish only under its own name."""
    names = dict.fromkeys(
        shard_config.get_service_name(role) for shard_config in (config, *config.split_by_shard(role))
    )
    own_filters = {
        topic.format_name(): [topic.format_name(name) for name in names] for topic in TOPICS if "<name>" in topic.levels
    }
    read_filters, write_filters = _build_login_grant(role, role)
    # A service subscribes to its own presence, to correct a stale last will, and to its start-up probes.
    read_filters += [
        *own_filters[topics.PRESENCE.format_name()],
        *own_filters[topics.GROUP_PRESENCE.format_name()],
        topics.PROBE.format_name(),
    ]
    return AclGrant(
        read_filters,
        [name for wildcard_filter in write_filters for name in own_filters.get(wildcard_filter, [wildcard_filter])],
    )


def build_edge_grants(config: Config) -> dict[str, AclGrant]:
    grants = {HEALTH_CHECK: AclGrant([], [])} | _build_remote_grants(config)
    grants |= {role: _build_service_grant(config, role) for role in EDGE_ROLES}
    sources = _list_bound_sources(config)
    gateway = grants[Role.GATEWAY]
    gateway.read_filters.extend(dict.fromkeys(source.topic_filter for source in sources))
    gateway.write_filters.extend(
        dict.fromkeys(topics.REBIRTH.format_name(*source.sparkplug_node) for source in sources if source.sparkplug_node)
    )
    return grants


def get_outbound_filters(config: Config) -> dict[str, int]:
    """Return the filters that the bridge forwards to the cloud, with their QoS. Commands stay on the edge."""
    viewer_topics = [topic for topic in TOPICS if Role.VIEWER in topic.readers and Role.DEVICE not in topic.readers]
    outputs = [topic for topic in viewer_topics if {*topic.writers} <= {*topics.SERVICE_ROLES}]
    return _get_written_filters(
        config, EDGE_ROLES, outputs + [topic for topic in TOPICS if {*topic.readers} & {*topics.CLOUD_ROLES}]
    )


def get_inbound_filters(config: Config) -> dict[str, int]:
    """Return the filters that the bridge forwards to the edge: only what the cloud's services publish."""
    return _get_written_filters(config, topics.CLOUD_ROLES, TOPICS)


def _get_written_filters(config: Config, roles: Sequence[Role], candidate_topics: Sequence[Topic]) -> dict[str, int]:
    names = [name for role in roles for name in _build_service_grant(config, role).write_filters]
    return {
        name: topic.qos for topic in candidate_topics for name in names if matches_filter(topic.format_name(), name)
    }


def build_cloud_grants(config: Config) -> dict[str, AclGrant]:
    viewer = build_role_grant(Role.VIEWER)
    bridge = AclGrant([*get_inbound_filters(config)], [*get_outbound_filters(config), topics.BRIDGE.format_name()])
    grants: dict[str, AclGrant] = {HEALTH_CHECK: AclGrant([], []), Role.VIEWER: viewer, Role.BRIDGE: bridge}
    return grants | {role: _build_service_grant(config, role) for role in topics.CLOUD_ROLES}


def build_host_grants(config: Config) -> dict[str, AclGrant]:
    """Return the grants on the broker of `steadfuse run`, where every local client may read every topic.

    The services' grants do not depend on `config`, so a second `run` can use the same logins for other assets.
    """
    client_logins = ANONYMOUS, Role.VIEWER, *config.access.viewers, *config.access.devices
    write_filters: dict[str, list[str]] = {login: [] for login in client_logins}
    write_filters |= {
        role: _build_login_grant(role, role).write_filters for role in (*topics.SERVICE_ROLES, Role.OPERATOR)
    }
    write_filters[Role.GATEWAY].append(topics.REBIRTH.format_name())
    unattributed_filters = {topic.format_name() for topic in UNATTRIBUTED_TOPICS}
    for login in config.access.operators:
        write_filters[login] = [
            name for name in _build_operator_grant(login).write_filters if name not in unattributed_filters
        ]
    return {login: AclGrant(["#", "$SYS/#"], filters) for login, filters in write_filters.items()}


def format_host_access_list(grants: Mapping[str, AclGrant]) -> str:
    """Return an `acl_file` with `grants`, in which any client may also write readings and topics outside the table.

    Mosquitto applies the `pattern` lines, denials first, only if no `topic` line has granted the access.
    """
    denials = [f"pattern deny {topic.format_name()}\n" for topic in TOPICS if Role.DEVICE not in topic.writers]
    return "".join([format_acl_file(grants), "\n", *denials, "pattern write #\n"])


def format_acl_file(grants: Mapping[str, AclGrant]) -> str:
    """Return `grants` as Mosquitto's `acl_file`, in which the lines before the first user are for anonymous clients."""
    lines = []
    for user, grant in sorted(grants.items()):
        lines += [] if user == ANONYMOUS else ["", f"user {user}"]
        lines += [f"topic read {name}" for name in grant.read_filters]
        lines += [f"topic write {name}" for name in grant.write_filters]
    return "\n".join([*lines, ""])
