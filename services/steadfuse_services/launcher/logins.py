"""The logins on the broker that `steadfuse run` starts."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.topics import Role
from steadfuse_services.launcher import servers
from steadfuse_services.launcher.locks import get_broker_directory, is_locked, wait_for_lock
from steadfuse_services.launcher.temporary_directory import DISK_FULL_ERRORS
from steadfuse_services.provisioning import acl
from steadfuse_services.provisioning.credentials import CredentialStore
from steadfuse_services.runtime.clock_policy import get_clock_policy
from steadfuse_services.runtime.error_log import log

REQUIRED_MARKER = "login-required"  # an empty file in the broker's directory, for the runs that share the broker


@dataclass(frozen=True)
class Logins:
    """The services always send their passwords, because the ids of their sessions are derived from them."""

    credentials: CredentialStore
    is_required: bool  # whether the broker checks the passwords and has an access list
    is_verified: bool = True  # whether the broker is known to be the one that these logins were made for

    def configure_service(self, config: Config, role: Role) -> Config:
        """Return `config` with the login of `role`. If logins are required, so is one for acting on the dashboard."""
        broker = config.broker.model_copy(
            update={
                "username": str(role),
                "password_file": self.credentials.get_password_file(role),
                "operator_login": str(Role.OPERATOR) if self.is_required and self.is_verified else None,
            }
        )
        dashboard = config.dashboard
        if role is Role.DASHBOARD and self.is_required and not dashboard.read_passwords():
            paths = {
                str(name): self.credentials.get_password_file(name)
                for name in (Role.OPERATOR, *config.access.operators)
            }
            users = {name: path for name, path in paths.items() if name == Role.OPERATOR or path.exists()}
            dashboard = dashboard.model_copy(update={"users": users, "guests": True})
        return config.model_copy(update={"broker": broker, "dashboard": dashboard})

    def log_instructions(self, config: Config) -> None:
        if self.is_required:
            for name in (Role.OPERATOR, *config.access.operators):
                log.info(
                    "to act, log in as %s, with the password in %s", name, self.credentials.get_password_file(name)
                )


def create_logins(
    config: Config, broker_directory: Path, scratch_directory: Path, *, is_required: bool
) -> tuple[Logins, list[str]]:
    """Create the missing passwords. Return the logins, and the lines of mosquitto.conf that enforce them."""
    host_grants = acl.build_host_grants(config)
    users: Collection[str] = set(host_grants) - {acl.ANONYMOUS} if is_required else topics.SERVICE_ROLES
    state_directory = config.state_directory if get_clock_policy(config).keeps_state else scratch_directory
    credentials = _create_passwords(state_directory, scratch_directory, users)
    marker_path = broker_directory / REQUIRED_MARKER
    if not is_required:
        marker_path.unlink(missing_ok=True)
        return Logins(credentials, is_required=False), []
    with suppress(OSError):  # on a full disk; the broker enforces the logins without the marker too
        marker_path.touch()
    passwords_path = scratch_directory / "passwords"
    credentials.write_password_hashes(passwords_path, users)
    acl_path = scratch_directory / "acl"
    acl_path.touch(mode=0o600)
    acl_path.write_text(acl.format_host_access_list(host_grants), encoding="utf-8")
    return Logins(credentials, is_required=True), [f"password_file {passwords_path}", f"acl_file {acl_path}"]


def find_shared_logins(config: Config) -> Logins | None:
    """Return the logins for `config.broker` if it has none, and belongs to a run with the same state directory."""
    broker = config.broker
    if broker.url is None or broker.username or broker.is_encrypted:
        return None
    host, port = broker.address
    directory = get_broker_directory(config, port)
    credentials = CredentialStore(config.state_directory)
    if (
        host not in ("localhost", servers.LOOPBACK)
        or not directory.is_dir()
        or not credentials.list_users() >= {*topics.SERVICE_ROLES}
    ):
        return None
    is_required = (directory / REQUIRED_MARKER).exists()
    if not is_locked(directory):
        # A broker that listens is the user's own. If none does, the other run may start later, as after a reboot.
        return (
            Logins(credentials, is_required, is_verified=False)
            if is_required and not servers.is_listening(port)
            else None
        )
    if config.controller and not is_required:
        raise SteadfuseError(
            f"the broker at {broker.url} requires no login, because the `steadfuse run` that starts it has no"
            " [controller]; let the run with the [controller] start the broker"
        )
    return Logins(credentials, is_required)


def _create_passwords(state_directory: Path, scratch_directory: Path, users: Collection[str]) -> CredentialStore:
    credentials = CredentialStore(state_directory)
    try:
        credentials.vault_directory.mkdir(mode=0o700, exist_ok=True)
        with wait_for_lock(credentials.vault_directory):
            credentials.create_passwords(users)
        return credentials
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise SteadfuseError(
                f"cannot create the passwords in {credentials.vault_directory}: {error.strerror}"
            ) from error
        log.warning(
            "cannot save new passwords in %s: %s; they end with this run", credentials.vault_directory, error.strerror
        )
    temporary_credentials = CredentialStore(scratch_directory)
    temporary_credentials.vault_directory.mkdir(mode=0o700)
    for user in credentials.list_users():
        shutil.copy(credentials.get_password_file(user), temporary_credentials.vault_directory)
    temporary_credentials.create_passwords(users)
    return temporary_credentials
