# The source of boot.scr, which `slotup disk` puts on the partition `boot`. It chooses the slot to
# boot, counts boots, and falls back. docs/integrating.md describes it.
#
# No update replaces this script, so it leaves all that may change to two optional files of
# NAME=VALUE lines: board.env beside this script, and boot.env beside a slot's kernel.
#
# It uses only commands that stock builds of U-Boot have, and none of those can add two numbers. So
# it makes addresses and block numbers by joining hex digits, and it counts by searching a list.
#
# The partition `ab-state` holds the boot counter in its block 0, and the two copies of the A/B state
# in its blocks 0x40 and 0x80. This script writes only the boot counter, which has these bytes:
#
#   0 to 4   the CRC and the flag of the copy of the state on which the counter builds
#   5        the chosen slot, as 0x0a or 0x0b
#   6        1 in a trial, and otherwise 0
#   7        the number of boots, as two decimal digits
#   8 to 11  the bytes 4 to 7 again
#
# A counter that is torn, or that builds on another copy of the state, is ignored.
#
# Until it loads a kernel, the script works in the kernel's memory:
#
#   ${ab_mem}0000  the first 8 bytes of the boot counter, as they have to be
#   ${ab_mem}1000  a copy of the state without its flag
#   ${ab_mem}4000  the blocks that are read or written

setenv ab_disk ${devtype} ${devnum}

# ab_strip sets ab_high to ab_number without its last hex digits. ab_places lists the zeros that
# follow each of the digits that are kept.
setenv ab_strip '
	setenv ab_high
	for ab_zeros in ${ab_places}; do run ab_find_digit; done'
setenv ab_find_digit '
	for ab_digit in 0 1 2 3 4 5 6 7 8 9 a b c d e f; do
		if itest ${ab_high}${ab_digit}${ab_zeros} -le ${ab_number}; then setenv ab_best ${ab_digit}; fi
	done
	setenv ab_high ${ab_high}${ab_best}'

# ab_read_text imports the text file ab_file from the partition ab_part. It accepts the line ends and
# the byte order mark of Windows. It also accepts an empty file, which U-Boot cannot load from ext4.
setenv ab_read_text '
	if load ${ab_disk}:${ab_part} ${kernel_addr_r} ${ab_file}; then
		if itest.w *${kernel_addr_r} -eq bbef; then mw.b ${kernel_addr_r} 20 3; fi
		env import -t -r ${kernel_addr_r} ${filesize} || echo "slotup: cannot import ${ab_file}"
	else
		size ${ab_disk}:${ab_part} ${ab_file} && test ${filesize} = 0
	fi'

# ab_defaults says how a kernel is loaded and started, unless board.env or boot.env says otherwise.
setenv ab_defaults '
	setenv ab_args
	setenv ab_watchdog false
	setenv ab_load run ab_load_kernel ab_load_fdt ab_load_initrd
	setenv ab_root run ab_default_root
	setenv ab_start run ab_booti
	setenv ab_part ${distro_bootpart}
	setenv ab_file /board.env
	if test -e ${ab_disk}:${ab_part} ${ab_file}; then run ab_read_text; fi'

setenv ab_load_kernel '
	load ${ab_disk}:${ab_part} ${kernel_addr_r} ${ab_dir}Image || load ${ab_disk}:${ab_part} ${kernel_addr_r} ${ab_dir}Image.gz'

# A slot without a device tree gets the firmware's.
setenv ab_load_fdt '
	setenv ab_file
	for ab_name in board.dtb ${fdtfile} dtbs/${fdtfile}; do
		if test ${ab_name} != dtbs/ && test -e ${ab_disk}:${ab_part} ${ab_dir}${ab_name}; then setenv ab_file ${ab_dir}${ab_name}; fi
	done
	if test -n "${ab_file}"; then
		setenv ab_fdt ${fdt_addr_r}
		if test -z "${ab_fdt}"; then setenv ab_fdt ${scriptaddr}; fi
		load ${ab_disk}:${ab_part} ${ab_fdt} ${ab_file}
	elif test -n "${fdt_addr}"; then
		setenv ab_fdt ${fdt_addr}
	else
		setenv ab_fdt ${fdtcontroladdr}
	fi'

# The arguments in ab_wait make a missing root end in a reset. A plain `rootwait` would wait for
# ever. Linux before 6.6 ignores `rootwait=30`, and needs `rootdelay` instead.
setenv ab_load_initrd '
	if test -e ${ab_disk}:${ab_part} ${ab_dir}initrd.img; then
		setenv ab_wait rd.timeout=90 rd.shell=0 rd.emergency=reboot
		load ${ab_disk}:${ab_part} ${ramdisk_addr_r} ${ab_dir}initrd.img && setenv ab_initrd ${ramdisk_addr_r}:${filesize}
	else
		true
	fi'

setenv ab_default_root 'setenv bootargs root=PARTUUID=${ab_uuid}'
setenv ab_booti '
	if test -z "${kernel_comp_addr_r}"; then run ab_find_room; fi
	if test -z "${kernel_comp_size}"; then setenv kernel_comp_size 4000000; fi
	booti ${kernel_addr_r} ${ab_initrd} ${ab_fdt}'

# `booti` unpacks a compressed kernel at kernel_comp_addr_r, which many boards leave unset.
# ab_find_room sets it to the first multiple of 256 MiB that leaves 128 MiB for the initramfs.
setenv ab_find_room '
	setenv ab_high f
	for ab_digit in e d c b a 9 8 7 6 5 4 3 2 1 0; do
		if itest ${ab_digit}8000000 -ge ${ramdisk_addr_r}; then setenv kernel_comp_addr_r ${ab_high}0000000; fi
		setenv ab_high ${ab_digit}
	done'

# ab_enter starts the kernel of the chosen slot, and returns only if that fails. With `gpt`, Linux
# uses the backup of the partition table if a power cut has torn the primary one.
setenv ab_enter '
	setenv ab_initrd -
	setenv ab_wait rootwait=30 rootdelay=3
	if itest ${bootcount} -gt 1; then setenv ab_wait rootwait=30 rootdelay=10; fi
	setenv ab_uuid
	part number ${ab_disk} rootfs.${slot} ab_part && part uuid ${ab_disk}:${ab_part} ab_uuid
	setenv ab_dir /boot/
	if part number ${ab_disk} boot.${slot} ab_part; then
		test -e ${ab_disk}:${ab_part} /boot/Image || test -e ${ab_disk}:${ab_part} /boot/Image.gz || test -e ${ab_disk}:${ab_part} /boot/boot.env || setenv ab_dir /
	fi
	setenv ab_file ${ab_dir}boot.env
	setenv ab_fine 1
	if test -e ${ab_disk}:${ab_part} ${ab_file}; then run ab_read_text || setenv ab_fine 0; fi
	setenv ab_watched 0
	if run ab_watchdog; then setenv ab_watched 1; fi
	if test ${ab_fine} = 1 && test -n "${ab_uuid}" && run ab_load && run ab_root; then
		setenv bootargs "${bootargs} ${ab_wait} gpt ro panic=3 slotup.slot=${slot} slotup.trial=${upgrade_available} slotup.script=3"
		setenv bootargs "${bootargs} slotup.read=${ab_was_read} slotup.boots=${ab_counted} slotup.watchdog=${ab_watched} ${ab_args}"
		run ab_start
	fi
	echo "slotup: slot ${slot} does not boot"'

# ab_import imports the copy of the state at the block ${ab_state}${ab_copy}, and fails if its CRC is
# wrong. Most builds of U-Boot expect no flag after the CRC, so the copy is first tried without it.
setenv ab_names slot upgrade_available bootcount bootlimit slotup_a slotup_b
setenv ab_import '
	for ab_name in ${ab_names}; do setenv ${ab_name}; done
	if ${devtype} read ${ab_mem}4000 ${ab_state}${ab_copy} 10 || ${devtype} read ${ab_mem}4000 ${ab_state}${ab_copy} 10; then
		cp.b ${ab_mem}4000 ${ab_mem}1000 4
		cp.b ${ab_mem}4005 ${ab_mem}1004 1ffb
		env import -c ${ab_mem}1000 1fff ${ab_names} || env import -c ${ab_mem}4000 2000 ${ab_names}
	else
		false
	fi'

# ab_read_state imports the newer of the valid copies, by U-Boot's rule for a redundant environment:
# the higher flag wins, but 0 wins over 0xff. It keeps that copy's CRC and flag.
setenv ab_read_state '
	setenv ab_live none
	setenv ab_copy 40
	if run ab_import; then setenv ab_live 40; cp.b ${ab_mem}4000 ${ab_mem}0000 5; fi
	setenv ab_copy 80
	if run ab_import && run ab_is_newer; then
		cp.b ${ab_mem}4000 ${ab_mem}0000 5
	else
		setenv ab_copy 40
		test ${ab_live} = 40 && run ab_import
	fi'
setenv ab_is_newer '
	if test ${ab_live} = none; then true
	elif itest.b *${ab_mem}0004 -eq ff && itest.b *${ab_mem}4004 -eq 0; then true
	elif itest.b *${ab_mem}0004 -eq 0 && itest.b *${ab_mem}4004 -eq ff; then false
	else itest.b *${ab_mem}4004 -gt *${ab_mem}0004
	fi'

# ab_read_counter takes the slot, the trial and the count from the boot counter, if that is valid.
setenv ab_counts 11 10 9 8 7 6 5 4 3 2 1 0
setenv ab_read_counter '
	if ${devtype} read ${ab_mem}4000 ${ab_state}00 1 && run ab_is_valid; then
		if itest.b *${ab_mem}4005 -eq b; then setenv slot b; else setenv slot a; fi
		if itest.b *${ab_mem}4006 -eq 0; then setenv upgrade_available 0; else setenv upgrade_available 1; fi
		for ab_each in ${ab_counts}; do
			if itest.b *${ab_mem}4007 -le ${ab_each}; then setenv bootcount ${ab_each}; fi
		done
	fi'
setenv ab_is_valid '
	itest.l *${ab_mem}4000 -eq *${ab_mem}0000 && itest.b *${ab_mem}4004 -eq *${ab_mem}0004 && itest.l *${ab_mem}4004 -eq *${ab_mem}4008'

# ab_save writes the boot counter and reads it back. It fails if there is no valid state.
setenv ab_save 'test ${ab_was_read} = 1 && run ab_write_counter'
setenv ab_write_counter '
	mw.b ${ab_mem}0005 ${slot}
	mw.b ${ab_mem}0006 ${upgrade_available}
	mw.b ${ab_mem}0007 ${bootcount}
	mw.b ${ab_mem}4000 0 1000
	cp.b ${ab_mem}0000 ${ab_mem}4000 8
	cp.b ${ab_mem}0004 ${ab_mem}4008 4
	if ${devtype} dev ${devnum} && ${devtype} write ${ab_mem}4000 ${ab_state}00 1; then
		mw.b ${ab_mem}4000 ff 10
		${devtype} read ${ab_mem}4000 ${ab_state}00 1 && run ab_is_valid && itest.l *${ab_mem}4004 -eq *${ab_mem}0004
	else
		false
	fi'

# ab_look reads both slot records, and sets these variables:
#
#   ab_other        the slot that is not chosen
#   ab_good         yes if the other slot's record says `good`
#   ab_whole        no if the other slot is half written, or holds wrong bytes
#   ab_chosen_good  yes if the chosen slot's record says `good`
setenv ab_look '
	if test ${slot} = b; then
		setenv ab_record "${slotup_b}"; run ab_check; setenv ab_record "${slotup_a}"; setenv ab_other a
	else
		setenv ab_record "${slotup_a}"; run ab_check; setenv ab_record "${slotup_b}"; setenv ab_other b
	fi
	setenv ab_chosen_good ${ab_good}
	run ab_check'
setenv ab_check '
	setenv ab_good no
	setenv ab_whole yes
	for ab_word in ${ab_record}; do
		if test "${ab_word}" = good; then setenv ab_good yes; fi
		if test "${ab_word}" = writing || test "${ab_word}" = why=checksum || test "${ab_word}" = why=corrupt || test "${ab_word}" = why=size || test "${ab_word}" = why=too-large; then
			setenv ab_whole no
		fi
	done
	true'
setenv ab_switch '
	echo "slotup: falling back to slot ${ab_other}"
	setenv slot ${ab_other}
	run ab_look'

# The script starts here.
run ab_defaults
setenv ab_number ${kernel_addr_r}
setenv ab_places 0000000 000000 00000 0000
run ab_strip
setenv ab_mem ${ab_high}

# ab_mem is wrong if this U-Boot lacks `itest`, or loads kernels above 4 GiB. The script then touches
# neither that memory nor the state.
setenv ab_was_read 0
if itest ${kernel_addr_r} -le ffffffff && ${devtype} dev ${devnum} && part start ${ab_disk} ab-state ab_number; then
	setenv ab_places 0000000 000000 00000 0000 000 00
	run ab_strip
	setenv ab_state ${ab_high}
	if run ab_read_state; then setenv ab_was_read 1; fi
fi
if test ${ab_was_read} = 0; then
	echo "slotup: there is no valid A/B state"
	for ab_name in ${ab_names}; do setenv ${ab_name}; done
fi
if test "${slot}" != b; then setenv slot a; fi
if itest 0${bootlimit} -eq 0; then setenv bootlimit 3; fi
if itest 0${upgrade_available} -ne 0; then
	setenv upgrade_available 1
else
	setenv upgrade_available 0
	setenv bootcount 0
fi
if test ${ab_was_read} = 1; then run ab_read_counter; fi

# Count this boot. The count stops at 11.
setenv ab_best 11
for ab_each in ${ab_counts}; do
	if itest ${ab_each} -gt 0${bootcount}; then setenv ab_best ${ab_each}; fi
done
setenv bootcount ${ab_best}

run ab_look
if test -n "${ab_choose}"; then
	# A person has chosen a slot at the prompt.
	if test "${ab_choose}" = ${ab_other} && test ${ab_whole} = yes; then run ab_switch; fi
	if test "${ab_choose}" != ${slot}; then echo "slotup: slot ${ab_choose} holds no whole image"; fi
	setenv upgrade_available 0
	setenv bootcount 1
elif test ${upgrade_available} = 1; then
	if itest ${bootcount} -gt ${bootlimit} || itest ${bootcount} -gt 10; then
		if test ${ab_whole} = yes; then run ab_switch; fi
		setenv upgrade_available 0
		setenv bootcount 1
	fi
elif itest ${bootcount} -gt 10 && test ${ab_good} = yes; then
	echo "slotup: ten boots in a row have not reached slotup"
	run ab_switch
	setenv upgrade_available 1
	setenv bootcount 1
fi

# While the other slot is good, a slot that is not good boots only on trial, whoever has chosen it.
setenv ab_needs_trial no
if test ${ab_chosen_good} = no && test ${ab_good} = yes; then
	setenv ab_needs_trial yes
	if test ${upgrade_available} = 0; then setenv upgrade_available 1; setenv bootcount 1; fi
fi

setenv ab_counted 0
if run ab_save; then
	setenv ab_counted ${bootcount}
elif test ${ab_needs_trial} = yes; then
	echo "slotup: cannot count boots"
	run ab_switch
	setenv upgrade_available 0
fi
run ab_enter

# The slot has failed to load. Outside a trial, the other slot gets one after the reset. But a good
# slot first gets all its own tries before the board goes to a slot that is not good. If boots are
# not counted, a reset would change nothing, so the other slot boots at once.
if test ${ab_whole} = yes; then
	if test ${ab_counted} = 0; then
		run ab_switch
		setenv upgrade_available 0
		run ab_defaults
		run ab_enter
	elif test ${upgrade_available} = 0; then
		setenv upgrade_available 1
		setenv bootcount 1
		if test ${ab_chosen_good} = no || test ${ab_good} = yes; then run ab_switch; setenv bootcount 0; fi
		run ab_save
	fi
fi
sleep 1
reset
