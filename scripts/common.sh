# shellcheck shell=bash
# shellcheck disable=SC2034 # the variables are for the scripts that source this one
# Shared by the scripts here and in packaging/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=$(realpath -m "${OXFAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/oxfab}")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
export OXFAB_CACHE=$cache

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "$@"; exit 1; }

# quietly LOG COMMAND...: run COMMAND, and show the end of its output only if it fails.
quietly() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 </dev/null || { tail -n 40 "$log" >&2; die "'$*' failed; its output is in $log"; }
}

# The old stack is always there; the new one wherever scripts/setup found micromamba.
stacks() {
    echo old
    [ ! -e "$cache/new/.complete" ] || echo new
}

# The Debian mirror that this machine already uses.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p | grep . ||
        die "apt knows no Debian mirror; run 'apt-get update'"
}

# private_apt NAME SOURCES ARGUMENT...: apt-get with a source list of its own, so that the machine's stays as it is.
private_apt() {
    local state=$cache/apt/$1 sources=$2
    shift 2
    mkdir -p "$state/lists/partial" "$state/parts"
    printf '%s\n' "$sources" >"$state/sources.list"
    apt-get -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/parts" \
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)" "$@"
}
