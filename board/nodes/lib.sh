# shellcheck shell=bash disable=SC2034,SC2154 # Its users set $here and $dir, and read the rest.
# What the scripts of one cluster share.
#
#   DIR/site.pid         process 1 of the site, whose namespaces hold everything that runs
#   DIR/hosts            /etc/hosts of the site and of every node
#   DIR/images/          the OS images, served as http://images.site.test/
#   DIR/registry/        the container images, served as registry.site.test
#   DIR/nodes/NAME/      slot-a, slot-b, data/ (the data partition), console.log

PATH=$PATH:/usr/sbin:/sbin

# The site is 10.77.0.1. Node N is 10.77.0.1N, and its pods are in 10.244.N.0/24.
site_address=10.77.0.1
most_nodes=9

# Runs a command that can never reboot the host, set its clock or load a module.
confined=(setpriv --bounding-set '-sys_boot,-sys_time,-sys_module,-sys_rawio' --inh-caps -all)

die() {
    echo "$*" >&2
    exit 1
}

is_alive() { grep -qsv ') Z ' "/proc/$1"/task/*/stat; }

# The site's process 1, unless it has ended and its number may be another's.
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
