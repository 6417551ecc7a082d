# slotup's configuration for the Mono Gateway. Install this as /etc/slotup/config.yaml.
compatible: mono-gateway
# etcd is on the same eMMC as the slots, so an update must leave it some of the write speed.
writeLimit: 20MiB
# minUptime is longer than the watchdog's timeout of 60 s, so that an image which does not feed the
# watchdog is never confirmed.
health: {minUptime: 2m}
