#!/usr/bin/env bash
# Sets up .venv when needed, then runs the study: ./run_all.sh --help lists the flags.
#   ./run_all.sh --lab     opens the notebooks in JupyterLab instead
#   ./run_all.sh --test    runs the tests instead
#   ./run_all.sh --setup   only installs
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

wanted=$({ echo "$root"; cat "$root/requirements.txt" "$root/pyproject.toml"; } | cksum)
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "relalign needs Python 3.11 or newer; name one with PYTHON=/path/to/python ./run_all.sh" >&2
        exit 2
    fi
    echo "Installing into .venv; this takes a few minutes, once." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet -r "$root/requirements.txt"
    "$venv/bin/python" -m pip install --quiet -e "$root[test]"
    echo "$wanted" >"$venv/.installed"
fi

case "${1:-}" in
--setup) ;;
--test)
    shift
    cd "$root"
    unset MPLBACKEND # nbval needs inline figures
    export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 JUPYTER_DEFAULT_PROVISIONER_NAME=relalign-forking
    exec "$venv/bin/python" -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
        --nbval --nbval-current-env --nbval-cell-timeout 300 "$@"
    ;;
*) exec "$venv/bin/python" -m relalign run "$@" ;;
esac
