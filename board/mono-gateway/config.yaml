compatible: mono-gateway
slots: {a: PARTLABEL=rootfs.a, b: PARTLABEL=rootfs.b}
# etcd shares the eMMC with the slots.
writeLimit: 20MiB
