# shellcheck shell=bash
# Scripts source this file to keep what is slow to fetch or build in the user's cache. It sets
# $cache to the cache's folder, and defines `once`.

cache=$(realpath -ms "${XDG_CACHE_HOME:-$HOME/.cache}/slotup")

# once PATH RECIPE COMMAND...: runs COMMAND, which has to create PATH, unless PATH was already made
# with the same RECIPE. RECIPE is any text that changes whenever PATH has to be made again. COMMAND
# runs in a temporary folder, and other callers for the same PATH wait until it has finished.
#
# Do not call `once` in a condition, such as after `if` or before `||`. It relies on `set -e` to
# stop when COMMAND fails, and bash ignores `set -e` there.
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
