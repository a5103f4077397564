# Sourced by the scripts beside it, with $root set to the checkout: makes its .venv and keeps it current.

venv=$root/.venv
# onnxruntime reads this when it is imported, and otherwise queues reports of its use.
export ORT_DISABLE_TELEMETRY=1

# A venv holds absolute paths, so moving the checkout makes it as stale as editing pyproject.toml does.
fingerprint() {
    echo "$root"
    cksum <"$root/pyproject.toml"
}

# A plain `pip install .` into the venv leaves a copy, which the scripts would run in place of the checkout.
is_installed() {
    ! compgen -G "$venv/lib/python*/site-packages/ipusim/__init__.py" >/dev/null &&
        [[ -x $venv/bin/python && -f $venv/installed-$1 && $(<"$venv/installed-$1") == "$(fingerprint)" ]]
}

install_extra() {
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "ipusim needs Python 3.11 or newer, and '$python' is not that. Name one, as in PYTHON=python3.12."
        exit 2
    fi

    # Scripts started together take turns. The lock lasts until descriptor 9 closes; macOS has no flock command.
    "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
    if is_installed "$1"; then
        return
    fi

    echo "Installing ipusim into $venv; this takes a minute or two."
    # pip can take a half-written package for a whole one, so an interrupted set-up starts again from nothing.
    # So does a copied checkout, whose pip would install into the original's venv.
    if [[ -e $venv/unfinished || $("$venv/bin/pip" --version 2>&1) != "pip "*" from $venv/"* ]]; then
        rm -rf "$venv"
        "$python" -m venv "$venv"
    fi
    rm -f "$venv"/installed-*
    touch "$venv/unfinished"
    "$venv/bin/pip" install -qq --disable-pip-version-check --editable "${root}[$1]"
    rm "$venv/unfinished"
    fingerprint >"$venv/installed-$1"
    # The bench extra includes the dev extra, and that the check extra.
    fingerprint >"$venv/installed-check"
    [[ $1 != bench ]] || fingerprint >"$venv/installed-dev"
}

# Usage: require_extra check|dev|bench. Standard input and output are left to the command that follows.
require_extra() {
    if ! is_installed "$1"; then
        install_extra "$1" </dev/null >&2 9<"$root"
    fi
}
