#!/usr/bin/env bash
# Trains on the machines of a host file, with a replica on each, so that keys never cross the network.
# Usage: mpirun.sh HOSTS TRAIN-OPTION...        The same command goes on after a stop.
# Each machine needs ssh without a password, and the program, the model and the data under the same paths.
set -euo pipefail
hosts=$1
shift

# On SIGTERM or Ctrl-C, mpirun kills the ranks within seconds: too soon for a checkpoint. So it runs out of the
# terminal's reach and gets SIGUSR1 instead, which it only passes on.
setsid mpirun --hostfile "$hosts" --bind-to none \
    "${RINGSPAN:-$PWD/build/ringspan}" train --dp "$(grep -c '^[^#].*slots=' "$hosts")" --resume "$@" &
job=$!
trap 'kill -USR1 $job; wait $job' TERM INT HUP USR1
wait $job
