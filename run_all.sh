#!/usr/bin/env bash
# Sets up .venv when needed, then runs the study: ./run_all.sh --help lists the flags.
#   ./run_all.sh --lab     opens the notebooks in JupyterLab instead
#   ./run_all.sh --test    runs the tests instead
#   ./run_all.sh --setup   only installs
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

refuse() {
    echo "relalign needs $1" >&2
    exit 2
}

# Elsewhere some of the pinned packages have no wheels, and pip would fail with pages of errors.
check_machine() {
    local python=$1 facts version system processor macos glibc
    local name_another="name one with PYTHON=/path/to/python ./run_all.sh"

    # Ask Python and not uname: on Apple silicon, a Python built for Intel needs Intel's wheels.
    facts=$("$python" -c '
import platform
print(platform.python_version())
print(platform.system())
print(platform.machine())
print(platform.mac_ver()[0])
print(platform.libc_ver()[1] if platform.libc_ver()[0] == "glibc" else "")
' 2>/dev/null) || refuse "Python 3.11 to 3.14, and '$python' does not run; $name_another"
    { read -r version; read -r system; read -r processor; read -r macos; read -r glibc; } <<<"$facts" || true

    case $version in
    3.11.* | 3.12.* | 3.13.* | 3.14.*) ;;
    *) refuse "Python 3.11 to 3.14, and '$python' is $version; $name_another" ;;
    esac

    case "$system $processor" in
    "Linux x86_64" | "Linux aarch64")
        if [ -z "$glibc" ] || is_older "$glibc" 2.28; then
            refuse "glibc 2.28 or newer, and this Linux has ${glibc:-none}; use a newer system, or a Debian container"
        fi
        ;;
    "Darwin arm64")
        if is_older "$macos" 14.0; then
            refuse "macOS 14 or newer, and this is $macos; update macOS, or use a Linux container"
        fi
        ;;
    "Darwin x86_64")
        refuse "a Python for Apple silicon, as torch has no Intel build; $name_another, or on an Intel Mac use a Linux container"
        ;;
    *) refuse "Linux on x86_64 or aarch64, or macOS, and this is $system on $processor; on Windows use WSL, and elsewhere another machine" ;;
    esac
}

# Whether version $1 comes before version $2.
is_older() {
    local first
    first=$(printf '%s\n' "$1" "$2" | sort -t . -k 1,1n -k 2,2n | head -n 1)
    [ "$first" != "$2" ]
}

wanted=$({ echo "$root"; cat "$root/requirements.txt" "$root/pyproject.toml"; } | cksum)
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    check_machine "$python"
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
    unset PYTHONDONTWRITEBYTECODE # or each of the tests' many processes would compile lib again
    export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 JUPYTER_DEFAULT_PROVISIONER_NAME=relalign-forking
    tier=(--nbval --nbval-current-env --nbval-cell-timeout 300)
    if [ "${1:-}" = --fast ]; then
        shift
        tier=(-m "not slow")
    fi
    exec "$venv/bin/python" -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "${tier[@]}" "$@"
    ;;
*) exec "$venv/bin/python" -m relalign run "$@" ;;
esac
