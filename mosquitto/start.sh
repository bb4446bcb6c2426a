#!/bin/bash
# Executes Mosquitto with common.conf and the files given.
set -euo pipefail
umask 077
export TZ=UTC0 # or the C library looks for /etc/localtime at every line of the log
cat /etc/steadfuse/common.conf "$@" >/tmp/mosquitto.conf

# Devices are added and revoked without a restart: Mosquitto reloads its logins on SIGHUP.
touch /tmp/loaded
while sleep 1; do
    if [[ /keys/acl -nt /tmp/loaded ]]; then
        touch /tmp/loaded
        kill -HUP $$
    fi
done &

noise_pattern='^[^ ]+ (Received|Sending|Saving|No will|Will message|[[:space:]]|Bridge [^ ]+ (sending|doing)'
noise_pattern+='|New (client )?connect(ion|ed) from 127\.0\.0\.1:|Client health-check disconnected\.$)'
# As a batch job, the filter does not preempt the broker at every line.
exec mosquitto -c /tmp/mosquitto.conf > >(exec chrt --batch 0 grep --line-buffered --text -vE "$noise_pattern")
