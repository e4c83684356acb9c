#!/usr/bin/env bash
# run.sh NAME [FLAGS...] computes one part of notebook 09g, and packs it beside this file. Run it in a checkout of the
# frozen commit, with the project's environment active. It resumes after an interruption.
set -euo pipefail
parts=$(cd "$(dirname "$0")" && pwd)

python -m relalign run --profile paper --out "runs/$1" --only 09g -p workers "${WORKERS:-0}" "${@:2}"
python -m relalign pack "runs/$1" --out "$parts/$1"
