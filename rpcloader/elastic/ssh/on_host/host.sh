#!/bin/sh
# The first thing to run on a host, which may have no Python. It arrives on the standard input of
# `sh`, followed by one line that calls a function below. So no user's text meets the login shell.
set -eu
folder=${XDG_CACHE_HOME:-$HOME/.cache}/rpcloader/ssh
machine=$(uname -n)

die() {
    printf '%s\n' "$*" >&2
    exit 1
}

# KIND TEXT. The mark tells our lines from those of login scripts.
send() { printf '\n@rpcloader %s %s\n' "$1" "$2"; }

# CODE_HASH PYTHON_VERSION PYTHON, the last of which is empty unless the user has named one.
serve() {
    [ "$(uname -s)" = Linux ] || die "it runs $(uname -s), and a host needs Linux"
    command -v rsync >/dev/null || die "it has no rsync; install that there"
    code=$folder/code/$1 python=$3 uv=
    (umask 077 && mkdir -p "$code")
    send folder "$folder"
    read -r _ # The trainer has copied the code.
    if [ -z "$python" ]; then
        export UV_CACHE_DIR="$folder/uv/cache" UV_PYTHON_INSTALL_DIR="$folder/uv/python"
        # uv leaves a lock file beside its passwords, also for a user who has none.
        [ -d "${XDG_DATA_HOME:-$HOME/.local/share}/uv/credentials" ] ||
            export UV_CREDENTIALS_DIR="${UV_CREDENTIALS_DIR:-$folder/uv/credentials}"
        for uv in "$code/uv" uv "$HOME/.local/bin/uv" ''; do
            if "$uv" --version >/dev/null 2>&1; then break; fi
        done
        [ -n "$uv" ] || die "the trainer's uv can't run on this $(uname -m) machine;" \
            "install uv there, or name an existing Python with --python"
        python=$(cd "$code" && "$uv" run --quiet --no-project --python "$2" \
            python -c 'import sys; print(sys.executable)' </dev/null) ||
            die "uv found no Python $2 there, and can't download one; install it"
    fi
    case $python in
        \~/*) python=$HOME/${python#??} ;;
        /*) ;;
        */*) python=$PWD/$python ;;
    esac
    command -v "$python" >/dev/null || die "it has no $python; check --python"
    "$python" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != sys.argv[1])' "$2" ||
        die "$python is not Python $2, as the trainer's is; name another with --python"
    cd "$code"
    exec "$python" -E -S -m rpcloader.elastic.ssh.on_host.agent "$folder" "$uv"
}

# RUN_FOLDER. An agent holds this lock, so a reused process id is never taken for it.
is_running() { [ -e "$1/record" ] && ! flock -n "$1/record" true; }

need_flock() { command -v flock >/dev/null || die "it has no flock; install util-linux there"; }

status() {
    need_flock
    for run in "$folder/runs/$machine".*; do
        if is_running "$run"; then
            send say "${run##*/"$machine".} is running: $(sed -n 2p "$run/record")"
        fi
    done
    [ -d "$folder" ] || { send say "nothing is kept there" && return; }
    send say "$(du -sh "$folder" | cut -f1) in $folder"
    for copy in "$folder"/data/*/source; do
        if [ -e "$copy" ]; then
            send say "$(du -sh "${copy%/*}" | cut -f1) of that is a copy of $(cat "$copy")"
        fi
    done
}

# NAME
stop() {
    need_flock
    run=$folder/runs/$machine.$1
    is_running "$run" || { send say "$1 is not running" && return; }
    kill -TERM "$(sed -n 1p "$run/record")"
    tries=0
    while is_running "$run"; do
        [ $((tries += 1)) -le 100 ] || die "$1 does not end"
        sleep 0.2
    done
    send say "stopped $1"
}

clean() {
    status
    # Also those of other hosts that share this home folder.
    for run in "$folder"/runs/*; do
        ! is_running "$run" || die "${run##*/} is using it; end that run, or stop that launcher"
    done
    [ -d "$folder" ] || return 0
    chmod -R u+rwX "$folder"
    rm -rf "$folder"
    rmdir "${folder%/*}" 2>/dev/null || true # It stays if a trainer on that host uses it.
    send say "removed it"
}
