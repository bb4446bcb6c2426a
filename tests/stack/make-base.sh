#!/usr/bin/env bash
# Builds a Debian slim image with the given name without a container registry, unless that image exists.
set -euo pipefail
docker image inspect "$1" >/dev/null 2>&1 && exit

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase trixie "$root" >/dev/null
rm -rf "$root"/usr/share/{doc,info,locale,man}/* "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/*
# As in the public image: no daemon starts during a build, and no package, manual or translation is kept.
printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d"
printf 'path-exclude /usr/share/%s/*\n' doc info locale man >"$root/etc/dpkg/dpkg.cfg.d/slim"
printf 'Dir::Cache::%s "";\n' pkgcache srcpkgcache >"$root/etc/apt/apt.conf.d/slim"
echo 'Binary::apt-get::APT::Keep-Downloaded-Packages "false";' >>"$root/etc/apt/apt.conf.d/slim"

# Builds use this machine's CA certificates.
changes=(--change "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
if [[ -f ${SSL_CERT_FILE:-} ]]; then
    install -m 644 "$SSL_CERT_FILE" "$root/etc/host-ca.crt"
    changes+=(--change "ENV SSL_CERT_FILE=/etc/host-ca.crt PIP_CERT=/etc/host-ca.crt")
fi
tar -C "$root" -c . | docker import "${changes[@]}" - "$1"
