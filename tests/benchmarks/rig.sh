# shellcheck shell=bash
# tests/bench sources this file. It sets up a simulated board and a web server, and defines the
# functions that make disks and take measurements. File names are relative to $work.

runs=${RUNS:-3}
work=$(mktemp -d)
board=$work/board disk=$work/disk
slot='' beside='' running='' daemon='' neighbour=''

drop_disk() {
    for device in $slot $beside; do losetup --detach "$device"; done
    [[ -z $daemon ]] || { kill "$daemon" && wait "$daemon"; }
    slot='' beside='' daemon=''
}

clean_up() {
    [[ -z $neighbour ]] || kill "$neighbour"
    drop_disk
    [[ -z $running ]] || losetup --detach "$running"
    [[ ! -s $work/nginx.pid ]] || kill "$(<"$work/nginx.pid")"
    rm -rf "$work"
}
trap clean_up EXIT

# noise SIZE: prints that many random bytes. openssl's header is cut off, because slotup would
# refuse the data as an encrypted file.
noise() { head -c "$1" < <(openssl enc -aes-128-ctr -pbkdf2 -k "$1" </dev/zero 2>/dev/null | tail -c +17); }

digest() {
    [[ -e $work/$1.sum ]] || openssl sha256 -r "$work/$1" >"$work/$1.sum"
    cut -c-64 "$work/$1.sum"
}

# differing FILE FILE: prints the total size, in bytes, of the 4 KiB blocks that differ.
differing() {
    paste <(basenc --base16 -w 8192 "$work/$1") <(basenc --base16 -w 8192 "$work/$2") |
        awk '$1 "" != $2 "" { sum += 4096 } END { printf "%.0f", sum }'
}

# Without direct I/O, a loop device answers reads from the host's page cache.
direct_loop() {
    local device
    device=$(losetup --find --show --direct-io=on "$@")
    if [[ $(<"/sys/block/${device##*/}/loop/dio") != 1 ]]; then
        losetup --detach "$device"
        echo "The file system of ${*: -1} has no direct I/O." >&2
        return 1
    fi
    echo "$device"
}

# use_disk fast|slow SIZE: creates the device $slot. The slow disk also gets the device $beside,
# which shares the slot's speed limit.
use_disk() {
    drop_disk
    rm -f "$disk"
    truncate -s "$2" "$disk"
    if [[ $1 == fast ]]; then
        slot=$(direct_loop "$disk")
        return
    fi
    truncate -s 16M "$disk.beside"
    # A FUSE export mixes up writes that happen at the same time, so each writer gets its own.
    local file exports=()
    for file in "$disk" "$disk.beside"; do
        : >"$file.slow"
        exports+=(--blockdev "throttle,node-name=${file##*/},throttle-group=limits,file.driver=file,file.filename=$file"
            --export "fuse,id=${file##*/},node-name=${file##*/},mountpoint=$file.slow,writable=on")
    done
    qemu-storage-daemon --object throttle-group,id=limits,x-bps-write=50000000,x-bps-read=150000000 "${exports[@]}" &
    daemon=$!
    until [[ -s $file.slow ]]; do kill -0 "$daemon" && sleep 0.1; done
    slot=$(direct_loop "$disk.slow")
    beside=$(direct_loop "$disk.beside.slow")
}

# fill_slot FILE: fills the slot with copies of this 1 GiB file. It writes to the backing file, so
# the slow disk's speed limit does not apply.
fill_slot() {
    for _ in $(seq $(($(blockdev --getsize64 "$slot") >> 30))); do cat "$work/$1"; done |
        dd "of=$disk" bs=4M iflag=fullblock oflag=direct conv=notrunc status=none
    sync
    blockdev --flushbufs "$slot"
}

holds() { dd "if=$disk" bs=4M iflag=direct status=none | cmp --bytes "$(size "$1")" "$work/$1" - || ((PIPESTATUS[1] == 0)); }

size() { stat --dereference --format %s "$work/$1"; }

run_from() {
    [[ -z $running ]] || losetup --detach "$running"
    sync "$work/$1"
    running=$(direct_loop --read-only "$work/$1")
}

fetched() { awk '{ sum += $1 } END { printf "%.0f", sum }' "$work/access.log"; }

# Prints how many bytes have been read from the two slots, and how many have been written to them.
moved() {
    awk '{ read += $3 * 512; written += $7 * 512 } END { printf "%.0f %.0f", read, written }' \
        "/sys/block/${slot##*/}/stat" "/sys/block/${running##*/}/stat"
}

# Runs a command, and adds its figures to those of $row.
measured() {
    local before
    : >"$work/access.log"
    before=$(moved)
    TMPDIR=$work command time -o "$work/time" -f '%e %U %S %M' "$@" >"$work/output" 2>"$work/log" ||
        { cat "$work/log" >&2 && false; }
    # nginx logs a request after its last byte.
    sleep 0.2
    awk -v OFS='\t' -v row="${row?}" '{ print row, $1, $2 + $3, $4, $5, $8 - $6, $9 - $7 }' \
        <<<"$(<"$work/time") $(fetched) $before $(moved)" >>"$work/results"
}

# median ROW FIGURE: prints the median of one figure, such as `time`, over the runs of ROW.
median() {
    local -A column=([time]=2 [cpu]=3 [peak]=4 [fetched]=5 [read]=6 [written]=7)
    awk -F '\t' -v row="$1" -v at="${column[$2]}" '$1 == row { printf "%.2f\n", $at }' "$work/results" |
        sort -g | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] + 0 }' OFMT=%.2f CONVFMT=%.2f
}

heading() { printf '%-36s %7s %6s %8s %9s %9s %9s\n' '' 'time s' 'CPU s' 'peak MiB' 'fetch MiB' 'read MiB' 'wrote MiB'; }

show() {
    for figure in time cpu peak fetched read written; do median "$1" "$figure"; done | xargs |
        awk -v row="$1" -v M=1048576 \
            '{ printf "%-36s %7.2f %6.2f %8.1f %9.1f %9.0f %9.0f\n", row, $1, $2, $3 / 1024, $4 / M, $5 / M, $6 / M }'
}

# ratio WHAT THIS THAT [TARGET]: prints THIS divided by THAT, and whether that is at most TARGET.
ratio() {
    awk -v what="$1" '{ r = $1 / $2; printf "  %s: %.3f", what, r
        print NF < 3 ? "" : " (target " $3 ", " (r <= $3 ? "met" : "MISSED") ")" }' <<<"${*:2}"
}

configure() { printf '%s\n' "slots: {a: $running, b: $slot}" "${settings:-}" >"$board/etc/slotup/config.yaml"; }

# install_file FILE DIGEST: measures `slotup install` of a file on the web server.
install_file() {
    reset_board
    measured "$SLOTUP" --root "$board" install "$server/$1" --version v1.34.3 --sha256 "$2"
}

# pack IMAGE [OPTION]...: makes IMAGE.packed, and the OSUpgrade IMAGE.yaml.
pack() {
    measured "$SLOTUP" pack "$work/$1" --version "${version:-v1.34.3}" --output "$work/www/$1.packed" \
        --url "$server/$1.packed" "${@:2}"
    jq --null-input --arg catalog "$(echo 'images:' && echo '-' && sed 's/^/  /' "$work/output")" \
        '{apiVersion: "monok8s.io/v1alpha1", kind: "OSUpgrade", metadata: {name: "bench"},
          spec: {version: "v1.34.3", catalog: {inline: $catalog}}}' >"$work/$1.yaml"
}

# pack_from OLD NEW [OPTION]...: packs both images, and makes a delta from OLD to NEW.
pack_from() {
    row='' version=v1.34.0 pack "$1" --level 1
    pack "$2" --from "$work/www/$1.packed" "${@:3}"
}

# Restores the board's factory environment, whose slot records hold no checksum.
reset_board() {
    configure
    cp "$work/factory.env" "$environment"
}

# update_to IMAGE: measures `slotup run` with the OSUpgrade that `pack` has written for IMAGE.
update_to() {
    reset_board
    measured "$SLOTUP" --root "$board" run --no-reboot --from "$work/$1.yaml"
}

# cut_update_to IMAGE BYTES ROW: starts an update, kills slotup when it has fetched 80% of BYTES,
# and measures a second run. The first download is slowed, so that the kill comes at the right
# moment.
cut_update_to() {
    fill_slot random.img
    settings='download: {limit: 10MiB}' reset_board
    : >"$work/access.log"
    "$SLOTUP" --root "$board" run --no-reboot --from "$work/$1.yaml" &>"$work/log" &
    until (($(fetched) >= $2 * 8 / 10)); do kill -0 $! && sleep 0.01; done
    kill -KILL $!
    wait $! 2>/dev/null || true
    sleep 0.2
    local first
    first=$(fetched)
    configure
    row=$3 measured "$SLOTUP" --root "$board" run --no-reboot --from "$work/$1.yaml"
    holds "$1"
    show "$3"
    ratio "both runs, of an uncut one" $((first + $(fetched))) "$2" 1.1
}

make_bmap() {
    [[ -e $work/bmap ]] || bmaptool create --output "$work/bmap" "$work/new.img"
    echo "$work/bmap"
}

make_swu() (
    cd "$work/www"
    [[ -e ../cert.pem ]] || openssl req -x509 -newkey rsa:2048 -nodes -keyout ../key.pem -out ../cert.pem \
        -subj /CN=bench -addext extendedKeyUsage=emailProtection -addext keyUsage=digitalSignature 2>/dev/null
    cat >sw-description <<EOF
software = {
    version = "1.34.3";
    hardware-compatibility = ["1.0"];
    images: ({
        filename = "new.img.zst"; sha256 = "$(digest www/new.img.zst)"; compressed = "zstd";
        type = "raw"; device = "$slot"; installed-directly = true;
    });
};
EOF
    openssl cms -sign -in sw-description -out sw-description.sig -signer ../cert.pem -inkey ../key.pem \
        -outform DER -nosmimecap -binary
    printf '%s\n' sw-description sw-description.sig new.img.zst | cpio --quiet --create --format crc >new.swu
    sync
    echo new.swu
)

# Starts a writer beside the slot that behaves like etcd: it makes a small write and an fsync, about
# a hundred times a second.
start_neighbour() {
    fio --name neighbour --filename "$beside" --rw write --bs 4k --fsync 1 --thinktime 10ms \
        --time_based --runtime 1h --output-format json --output "$work/fio" &
    neighbour=$!
}

stop_neighbour() {
    kill -INT "$neighbour"
    wait "$neighbour" || true
    neighbour=''
    sed -n '/^{/,$p' "$work/fio" | jq -r '.jobs[0].sync.lat_ns |
        "  p99 of \(.N) fsyncs beside it: \(.percentile["99.000000"] / 1e6 | round) ms"'
}

pair=$(tests/benchmarks/reference-pair)
mkdir "$work/www"
chmod 755 "$work"
ln -s "$pair"/{old,new}.img "$work"
cp "$pair/new.img.zst" "$work/www"
noise 1G >"$work/random.img"
board/sim/board create "$board" v1.34.0 >/dev/null
environment=$board/dev/env
cp "$environment" "$work/factory.env"
run_from old.img

port=$((10000 + RANDOM % 22000))
server=http://127.0.0.1:$port
cat >"$work/nginx.conf" <<EOF
pid $work/nginx.pid;
user $(id -un);
events {}
http {
    log_format bytes \$body_bytes_sent;
    access_log $work/access.log bytes;
    sendfile on;
    server { listen 127.0.0.1:$port; root $work/www; }
}
EOF
nginx -e "$work/nginx.log" -c "$work/nginx.conf"
