# shellcheck shell=bash
# The user's cache of what takes long to fetch or build.

cache=$(realpath -ms "${XDG_CACHE_HOME:-$HOME/.cache}/slotup")

# once PATH RECIPE COMMAND...: has the command make PATH, unless it has done so by the same
# RECIPE, which is any text. It runs in a temporary folder. Other callers wait for it.
# Only `set -e` ends a command that fails, so this must not stand in a condition.
once() (
    mkdir -p "$cache" "$(dirname "$1")"
    exec 9>"$1.lock"
    flock 9
    recipe=$(cksum <<<"$2")
    [[ -e $1 && $(cat "$1.built" 2>/dev/null) == "$recipe" ]] && exit
    rm -rf "$1" "$1.built"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || exit
    "${@:3}" >&2
    echo "$recipe" >"$1.built"
)
