# shellcheck shell=bash
# Scripts that wait for a process to end source this file.

# is_alive PID: succeeds until the last thread of the process has ended. Until then, even a zombie
# keeps its ports and its mounts. This goes by the count of the threads, because a listing of
# /proc/PID/task can miss some while others end.
is_alive() {
    local fields
    read -ra fields 2>/dev/null <"/proc/$1/stat" && [[ ${fields[2]} != Z || ${fields[19]} != 1 ]]
}
