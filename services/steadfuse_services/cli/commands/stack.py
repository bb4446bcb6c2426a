"""`steadfuse stack`"""

import ipaddress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from steadfuse_services.cli.options import PATH_TYPE
from steadfuse_services.service_registry import get_asset_services, load_service_class

if TYPE_CHECKING:
    from steadfuse_services.provisioning.credentials import CredentialStore


@click.group(hidden=True)
@click.option(
    "--keys", "root", type=PATH_TYPE, default="/keys", show_default=True, help="The directory of the key volumes."
)
@click.pass_context
def stack(context: click.Context, root: Path) -> None:
    """Manage the containers' passwords and certificates. Use it as `docker compose run --rm setup COMMAND`."""
    from steadfuse_services.provisioning.credentials import CredentialStore

    context.obj = CredentialStore(root)


@stack.command("folders", hidden=True)
@click.pass_obj
def create_mount_points(credentials: "CredentialStore") -> None:
    """Create the mount points. A new volume inherits its owner from the directory in the image."""
    from steadfuse_services.provisioning.credentials import KEY_DIRECTORIES

    for name in KEY_DIRECTORIES:
        (credentials.root / name).mkdir(mode=0o700, parents=True, exist_ok=True)


@stack.command()
@click.argument("config_file", metavar="CONFIG", type=PATH_TYPE)
@click.option("--listen", type=ipaddress.ip_address, default="127.0.0.1", help="The host's address for devices.")
@click.pass_obj
def prepare(
    credentials: "CredentialStore", config_file: Path, listen: ipaddress.IPv4Address | ipaddress.IPv6Address
) -> None:
    """Check the config, and write the logins and access lists that it needs."""
    from steadfuse.config.loader import load_config
    from steadfuse_services.runtime.error_log import ErrorLog
    from steadfuse_services.runtime.service import ServiceContext

    config = load_config(config_file)
    # Constructing the services reports a config error once, here, instead of at every restart of each service.
    service_context = ServiceContext(config, ErrorLog())
    for name in get_asset_services(config):
        load_service_class(name)(service_context)
    credentials.write_all(config, [] if listen.is_unspecified else [str(listen)])
    click.echo("The logins are ready. To get the operator's: docker compose run --rm setup password operator")


@stack.command()
@click.argument("user")
@click.pass_obj
def password(credentials: "CredentialStore", user: str) -> None:
    """Print the password of `operator`, `viewer` or a device."""
    click.echo(credentials.require_password_file(user).read_text())


@stack.command()
@click.argument("user")
@click.pass_obj
def revoke(credentials: "CredentialStore", user: str) -> None:
    """Delete a user's password. The next `docker compose up` generates a new one, and invalidates the old one."""
    credentials.require_password_file(user).unlink()


@stack.command()
@click.pass_obj
def certificate(credentials: "CredentialStore") -> None:
    """Print the CA certificate with which a device verifies the broker."""
    from steadfuse_services.provisioning.certificates import CertificateAuthority

    click.echo(CertificateAuthority(credentials.vault_directory).certificate_file.read_text(), nl=False)
