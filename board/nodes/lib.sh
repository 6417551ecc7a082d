# shellcheck shell=bash disable=SC2034,SC2154 # Callers set $here and $dir, and use the rest.
# The scripts in this folder source this file for the settings and functions that they share. A
# cluster keeps these files in its folder, DIR (the script `site` explains what the site is):
#
#   DIR/site.pid         the ID of the site's process 1, whose namespaces hold all that runs
#   DIR/hosts            the /etc/hosts of the site and of every node
#   DIR/images/          the OS images, served as http://images.site.test/
#   DIR/registry/        the container images, served as registry.site.test
#   DIR/nodes/NAME/      a node's slot-a, slot-b, data/ (the data partition) and console.log

# shellcheck source=board/process.sh
. "$here/../process.sh"

PATH=$PATH:/usr/sbin:/sbin

# The site is 10.77.0.1. Node N is 10.77.0.1N, and its pods are in 10.244.N.0/24.
site_address=10.77.0.1
most_nodes=9

# A command with this prefix cannot reboot the host, set its clock or load a module.
confined=(setpriv --bounding-set '-sys_boot,-sys_time,-sys_module,-sys_rawio' --inh-caps -all)

die() {
    echo "$*" >&2
    exit 1
}

# Prints the ID of the site's process 1. This fails if that process has ended, even if another
# process has since been given the same ID.
site_pid() {
    local pid
    pid=$(cat "$dir/site.pid" 2>/dev/null) && [[ /proc/$pid/cwd -ef $dir ]] && echo "$pid"
}

in_site() {
    local pid
    pid=$(site_pid) || die "No cluster runs in $dir."
    nsenter --target "$pid" --mount --net --pid --wd="$PWD" "$@"
}

# within SECONDS WHAT COMMAND...: repeats the command until it succeeds.
within() {
    local end=$((SECONDS + $1))
    until ("${@:3}") >/dev/null 2>&1; do
        ((SECONDS < end)) || die "Waited $1 s in vain for $2."
        sleep 0.3
    done
}
