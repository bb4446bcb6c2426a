"""The stack's certificate authority, which issues the brokers' certificates with OpenSSL."""

import ipaddress
import subprocess
from collections.abc import Iterable
from pathlib import Path

from steadfuse.errors import SteadfuseError

# Nothing renews a certificate in a running stack, so the certificates outlast the hardware.
CA_VALIDITY_DAYS = 30 * 365
SERVER_VALIDITY_DAYS = 15 * 365


class CertificateAuthority:
    def __init__(self, directory: Path) -> None:
        self.key_file = directory / "ca.key"
        self.certificate_file = directory / "ca.crt"
        if not self.certificate_file.exists():
            extensions = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
            _create_certificate(self.key_file, self.certificate_file, "steadfuse CA", CA_VALIDITY_DAYS, extensions)

    def issue_certificate(self, directory: Path, hosts: Iterable[str]) -> None:
        """Write server.key and server.crt, valid for `hosts`, to `directory`."""
        # Small TLS libraries compare an address only with the DNS names.
        names = [f"{name_type}:{host}" for host in dict.fromkeys(hosts) for name_type in _get_name_types(host)]
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth", f"subjectAltName={','.join(names)}"]
        signer_options = "-CA", str(self.certificate_file), "-CAkey", str(self.key_file)
        _create_certificate(
            directory / "server.key",
            directory / "server.crt",
            "steadfuse broker",
            SERVER_VALIDITY_DAYS,
            extensions,
            *signer_options,
        )


def _get_name_types(host: str) -> tuple[str, ...]:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return ("DNS",)
    return "IP", "DNS"


def _create_certificate(
    key_path: Path,
    certificate_path: Path,
    subject: str,
    validity_days: int,
    extensions: list[str],
    *signer_options: str,
) -> None:
    temporary_path = certificate_path.with_suffix(".new")
    command = [
        "openssl",
        "req",
        "-x509",
        "-noenc",
        "-subj",
        f"/CN={subject}",
        "-days",
        str(validity_days),
        *signer_options,
    ]
    command += (
        ["-key", str(key_path)] if certificate_path.exists() else ["-newkey", "rsa:2048", "-keyout", str(key_path)]
    )
    command += [argument for extension in extensions for argument in ("-addext", extension)]
    result = subprocess.run([*command, "-out", str(temporary_path)], capture_output=True, text=True)
    if result.returncode:
        raise SteadfuseError(f"openssl cannot make {certificate_path}: {result.stderr.strip()}")
    temporary_path.replace(certificate_path)
