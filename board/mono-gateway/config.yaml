compatible: mono-gateway
slots: {a: PARTLABEL=rootfs.a, b: PARTLABEL=rootfs.b}
# etcd shares the eMMC with the slots.
writeLimit: 20MiB
# Longer than the watchdog's 60 s, so that an image which does not feed it is
# never confirmed.
health: {minUptime: 2m}
