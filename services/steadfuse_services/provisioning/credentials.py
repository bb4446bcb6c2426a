"""Writes the key volumes. Each container mounts one directory, so it can read only its own secrets."""

import base64
import hashlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.topics import Role
from steadfuse_services.provisioning import acl
from steadfuse_services.provisioning.certificates import CertificateAuthority

VAULT_DIRECTORY = "vault"
BROKER_DIRECTORY = "broker"
CLOUD_BROKER_DIRECTORY = "cloud-broker"
REDIS_DIRECTORY = "redis"
KEY_DIRECTORIES = (VAULT_DIRECTORY, BROKER_DIRECTORY, CLOUD_BROKER_DIRECTORY, REDIS_DIRECTORY, *topics.SERVICE_ROLES)
HASH_ROUNDS = 101  # Mosquitto's default. It hashes on its only thread, and these passwords are random.
# Only the host's loopback reaches the dashboard's port. Any local user may view, and the operator may act.
DASHBOARD_TOML = '\n[dashboard]\nhost = "0.0.0.0"\nguests = true\nusers = { operator = "operator.password" }\n'


class CredentialStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.vault_directory = root / VAULT_DIRECTORY

    def get_password_file(self, user: str) -> Path:
        return self.vault_directory / f"{user}.password"

    def list_users(self) -> set[str]:
        return {path.stem for path in self.vault_directory.glob(self.get_password_file("*").name)}

    def require_password_file(self, user: str) -> Path:
        """Return the password file of `user`, or raise if there is none."""
        if user not in (users := self.list_users()):
            existing_users = ", ".join(sorted(users)) or "none yet"
            raise SteadfuseError(f"there is no user {user!r}; `docker compose up` has made {existing_users}")
        return self.get_password_file(user)

    def write_all(self, config: Config, addresses: Iterable[str]) -> None:
        """Create the missing passwords, delete those of removed users, and rewrite all other files.

        The edge broker's certificate is valid for `addresses` as well as for the hosts in `config`.
        """
        authority = CertificateAuthority(self.vault_directory)
        edge_grants = acl.build_edge_grants(config)
        cloud_grants = acl.build_cloud_grants(config)
        for user in self.list_users() - {*edge_grants, *cloud_grants}:
            self.get_password_file(user).unlink()

        redis_password = self._read_or_create_secret(self.vault_directory / "redis.secret")
        # The services need neither to reconfigure Redis nor to empty it.
        redis_rules = f"#{hashlib.sha256(redis_password.encode()).hexdigest()} ~steadfuse/* +@all -@dangerous +info"
        _write_atomically(
            self.root / REDIS_DIRECTORY / "users.acl",
            f"user default on nopass -@all +ping\nuser steadfuse on {redis_rules}\n",
        )
        for role in topics.SERVICE_ROLES:
            _write_atomically(
                self.root / role / "broker.password", self._read_or_create_secret(self.get_password_file(role))
            )
            if role not in topics.RETRAINING_ROLES:
                _write_atomically(self.root / role / "redis.password", redis_password)
            _write_atomically(self.root / role / "servers.toml", _format_servers_toml(role, config))
        _write_atomically(
            self.root / Role.DASHBOARD / "operator.password",
            self._read_or_create_secret(self.get_password_file(Role.OPERATOR)),
        )

        _write_atomically(self.root / BROKER_DIRECTORY / "bridge.conf", self._format_bridge_config(config))
        for name, grants, hosts in (
            (CLOUD_BROKER_DIRECTORY, cloud_grants, ()),
            (BROKER_DIRECTORY, edge_grants, (*config.access.hosts, *addresses)),
        ):
            directory = self.root / name
            authority.issue_certificate(directory, [name, "localhost", "127.0.0.1", *hosts])
            _write_atomically(directory / "ca.crt", authority.certificate_file.read_text())
            # The default options of mosquitto_sub, which keep the password out of the process list.
            health_password = self._read_or_create_secret(self.get_password_file(acl.HEALTH_CHECK))
            _write_atomically(directory / "mosquitto_sub", f"-u {acl.HEALTH_CHECK}\n-P {health_password}\n")
            _write_atomically(directory / "passwords", self._format_password_hashes(grants))
            # The ACL is written last, because a running broker reloads all of these files when it changes.
            _write_atomically(directory / "acl", acl.format_acl_file(grants))

    def create_passwords(self, users: Iterable[str]) -> None:
        """Create a password file for each of `users` that has none."""
        for user in users:
            self._read_or_create_secret(self.get_password_file(user))

    def write_password_hashes(self, path: Path, users: Iterable[str]) -> None:
        """Write Mosquitto's `password_file` for `users` to `path`."""
        _write_atomically(path, self._format_password_hashes(users))

    def _read_or_create_secret(self, path: Path) -> str:
        if not path.exists() or not path.read_bytes().strip():
            _write_atomically(path, secrets.token_hex(20))
        return path.read_text().strip()

    def _format_password_hashes(self, users: Iterable[str]) -> str:
        """Return the text of Mosquitto's `password_file` for `users`."""
        lines = []
        for user in sorted(users):
            salt = secrets.token_bytes(12)
            digest = hashlib.pbkdf2_hmac(
                "sha512", self._read_or_create_secret(self.get_password_file(user)).encode(), salt, HASH_ROUNDS
            )
            lines.append(
                f"{user}:$7${HASH_ROUNDS}${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}\n"
            )
        return "".join(lines)

    def _format_bridge_config(self, config: Config) -> str:
        """Return the end of mosquitto/edge.conf. The client id is secret, because it gives access to the queue."""
        client_id = f"bridge-{self._read_or_create_secret(self.vault_directory / 'bridge-id.secret')[:16]}"
        lines = [
            f"remote_clientid {client_id}",
            f"remote_username {Role.BRIDGE}",
            f"remote_password {self._read_or_create_secret(self.get_password_file(Role.BRIDGE))}",
            f"notification_topic {topics.BRIDGE.format_name()}",
            *(f"topic {name} out {qos}" for name, qos in acl.get_outbound_filters(config).items()),
            *(f"topic {name} in {qos}" for name, qos in acl.get_inbound_filters(config).items()),
        ]
        return "\n".join([*lines, ""])


def _format_servers_toml(role: Role, config: Config) -> str:
    broker = CLOUD_BROKER_DIRECTORY if role in topics.CLOUD_ROLES else BROKER_DIRECTORY
    # Named operators may write the plain topics too, so with any of them the publisher is unknown.
    operator_login = "" if config.access.operators else f'operator_login = "{Role.OPERATOR}"\n'
    tables = [
        'state = "/data"\n\n[retraining]\n',
        f'[broker]\nurl = "mqtt://{broker}"\nusername = "{role}"\npassword_file = "broker.password"\n{operator_login}',
    ]
    if role not in topics.RETRAINING_ROLES:
        tables.append(
            f'[redis]\nurl = "redis://{REDIS_DIRECTORY}"\nusername = "steadfuse"\npassword_file = "redis.password"\n'
        )
    return "\n".join(tables) + (DASHBOARD_TOML if role is Role.DASHBOARD else "")


def _write_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text` atomically, since a container may be reading it."""
    temporary_path = path.with_name(f"{path.name}.new")
    with temporary_path.open("w", encoding="utf-8") as file:
        temporary_path.chmod(0o600)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
