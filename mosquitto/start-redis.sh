#!/bin/bash
# Usage: start-redis.sh DIRECTORY [OPTION]...
# Repairs a damaged append-only file in DIRECTORY, and then executes Redis with the options given.
set -euo pipefail
cd "$1"
shift

# Only the newest command log is appended to, and only it can be cut.
log=$(printf '%s\n' appendonlydir/*.incr.aof | sort --version-sort | tail -n 1)
if [[ -f $log ]] && ! redis-check-aof "$log" >/dev/null; then
    copy=$PWD/damaged/redis-$(date -u +%Y%m%dT%H%M%S.%6NZ)
    mkdir -p damaged
    if cp -r appendonlydir "$copy"; then
        redis-check-aof --fix "$log" <<<y
        echo "$log was damaged, and is cut at its last whole record. The original is in $copy."
    else
        rm -rf "$copy"
        echo "$log is damaged. It is not repaired, because it cannot be copied to $copy."
    fi
fi
exec redis-server --dir "$PWD" --appendonly yes --save "" "$@"
