# Sourced by the other scripts. Sets $ROOT and $PYTHON, and installs into .venv whatever is missing or stale.
# Set EXTRAS=dev beforehand for the test tools, or PYTHON to use an environment of your own as it is.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare_environment() {
    local venv=$ROOT/.venv stamp wanted
    stamp=$venv/.installed-${EXTRAS:-base}
    wanted=$(cat "$ROOT/pyproject.toml" "$ROOT/setup.py" | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$ROOT $wanted" ] && return

    if [ ! -x "$venv/bin/pip" ]; then
        local python
        for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        [ -n "$python" ] || { echo "error: segcli needs Python 3.11 or newer on the PATH." >&2; exit 1; }
        "$python" -m venv "$venv" >&2
    fi
    echo "Installing segcli into $venv. The first time, this takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet --editable "$ROOT${EXTRAS:+[$EXTRAS]}" >&2
    echo "$ROOT $wanted" | tee "$venv/.installed-base" >"$stamp"
}

# In what scripts/gpu-pack made, nothing is installed: the machine's own Python runs it.
[ ! -d "$ROOT/site-packages" ] || export PYTHONPATH=$ROOT:$ROOT/site-packages${PYTHONPATH:+:$PYTHONPATH}

if [ -z "${PYTHON:-}" ]; then
    if [ -d "$ROOT/site-packages" ]; then
        PYTHON=python3
    else
        prepare_environment
        PYTHON=$ROOT/.venv/bin/python
    fi
    # Instant unless a kernel has changed. Status 2 means no compiler, and segcli itself says what follows.
    "$PYTHON" "$ROOT/kernels/build.py" >&2 || [ $? -eq 2 ]
fi
