# shellcheck shell=bash
# Sourced by the entry points: keeps what the tests install out of the repository.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=$(realpath -m "${SHUNTER_TEST_CACHE:-$HOME/.cache/shunter-tests}")
export PYTHONDONTWRITEBYTECODE=1

# cached NAME INSTALLER [INPUT...]
# Runs `INSTALLER DIR INPUT...` once and prints DIR. DIR is named after the installer's
# text and its inputs (files by content), so changing a pin installs afresh.
cached() (
    set -euo pipefail
    name=$1 installer=$2
    shift 2
    key=$(
        declare -f "$installer"
        for input; do
            if [[ -f $input ]]; then cat "$input"; else echo "$input"; fi
        done
    )
    dir=$cache/$name-$(cksum <<<"$key" | cut -d ' ' -f 1)
    mkdir -p "$cache"
    # Two checkouts may share the cache.
    exec 9>"$dir.lock"
    flock 9
    if [[ ! -e $dir/.complete ]]; then
        echo "installing $name into $dir" >&2
        rm -rf "$dir"
        "$installer" "$dir" "$@" >&2
        touch "$dir/.complete"
    fi
    echo "$dir"
)

conda_env() {
    if ! command -v micromamba >/dev/null; then
        echo "these tests need micromamba on PATH, to install from conda-forge"
        return 1
    fi
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

python_env() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --requirement "$2"
}

# Called before any install, so that a missing binary is reported at once.
require_shunter() {
    SHUNTER=$(realpath -m "${SHUNTER:-$root/target/release/shunter}")
    export SHUNTER
    if [[ ! -x $SHUNTER ]]; then
        echo "$SHUNTER is missing: run 'cargo build --release', or set SHUNTER" >&2
        return 1
    fi
}
