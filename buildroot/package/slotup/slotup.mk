################################################################################
#
# slotup
#
################################################################################

# `make legal-info` skips a package that has no version.
SLOTUP_VERSION = local
SLOTUP_SITE = $(BR2_EXTERNAL_SLOTUP_PATH)/..
SLOTUP_SITE_METHOD = local
# The lines marked (crates) come from `board/release/notices --names TARGET`.
SLOTUP_LICENSE = \
	MIT or Apache-2.0, \
	(Apache-2.0 or MIT) and BSD-3-Clause (crates), \
	0BSD or MIT or Apache-2.0 (crates), \
	Apache-2.0 (crates), \
	Apache-2.0 and ISC (crates), \
	Apache-2.0 or ISC or MIT (crates), \
	Apache-2.0 or MIT (crates), \
	Apache-2.0 with LLVM-exception or Apache-2.0 or MIT (crates), \
	BSD-2-Clause or Apache-2.0 or MIT (crates), \
	BSD-3-Clause (crates), \
	BSD-3-Clause and BSD-2-Clause (crates), \
	BSL-1.0 (crates), \
	CDLA-Permissive-2.0 (crates), \
	ISC (crates), \
	MIT (crates), \
	MIT or Apache-2.0 (crates), \
	MIT or Zlib or Apache-2.0 (crates), \
	MIT-0 (crates), \
	Unlicense or MIT (crates), \
	Zlib or Apache-2.0 or MIT (crates)
SLOTUP_LICENSE_FILES = LICENSE-MIT LICENSE-APACHE NOTICES-crates

# Copy only what the build reads. This leaves out target/, and any Buildroot output folder inside
# the checkout.
SLOTUP_OVERRIDE_SRCDIR_RSYNC_EXCLUSIONS = \
	--include '/Cargo.*' --include '/LICENSE-*' --include /src --include /board \
	--include /.fuzz --exclude '/*'

# Buildroot builds offline, but vendors crates only for sources that it downloads. This source is
# local, so the configure step fetches the crates. No other step needs the network.
define SLOTUP_CONFIGURE_CMDS
	cd $(@D) && $(HOST_MAKE_ENV) $(PKG_COMMON_CARGO_ENV) cargo fetch --locked
endef

define SLOTUP_WRITE_NOTICES
	$(HOST_MAKE_ENV) $(PKG_COMMON_CARGO_ENV) CARGO_NET_OFFLINE=true \
		$(SLOTUP_DIR)/board/release/notices $(RUSTC_TARGET_NAME) \
		>$(SLOTUP_DIR)/NOTICES-crates
endef
SLOTUP_POST_CONFIGURE_HOOKS += SLOTUP_WRITE_NOTICES

# Buildroot overrides the release profile of Cargo.toml. These settings restore the options that
# keep the binary small.
SLOTUP_CARGO_ENV = \
	CARGO_PROFILE_RELEASE_OPT_LEVEL=z \
	CARGO_PROFILE_RELEASE_LTO=true \
	CARGO_PROFILE_RELEASE_CODEGEN_UNITS=1

ifneq ($(BR2_PACKAGE_SLOTUP_WORKSTATION),y)
SLOTUP_CARGO_BUILD_OPTS = --no-default-features
SLOTUP_CARGO_INSTALL_OPTS = --no-default-features
endif

SLOTUP_HEALTH_CHECKS = \
	$(if $(BR2_PACKAGE_SLOTUP_HEALTH_INIT),10-init-finished) \
	$(if $(BR2_PACKAGE_SLOTUP_HEALTH_ROUTE),20-default-route)

define SLOTUP_INSTALL_SERVICE
	$(INSTALL) -D -m 0755 $(@D)/board/common/slotup-service \
		$(TARGET_DIR)/usr/sbin/slotup-service
	$(INSTALL) -D -m 0755 $(@D)/board/common/restart-kubelet \
		$(TARGET_DIR)/etc/slotup/hooks/post-confirm.d/50-restart-kubelet
	$(foreach check,$(SLOTUP_HEALTH_CHECKS), \
		$(INSTALL) -D -m 0755 $(@D)/board/common/health.d/$(check) \
			$(TARGET_DIR)/etc/slotup/hooks/health.d/$(check)
	)
endef
SLOTUP_POST_INSTALL_TARGET_HOOKS += SLOTUP_INSTALL_SERVICE

ifeq ($(BR2_PACKAGE_SLOTUP_DATA),y)
define SLOTUP_INSTALL_DATA
	$(INSTALL) -D -m 0755 $(@D)/board/common/slotup-data \
		$(TARGET_DIR)/usr/sbin/slotup-data
	mkdir -p $(TARGET_DIR)/data
endef
SLOTUP_POST_INSTALL_TARGET_HOOKS += SLOTUP_INSTALL_DATA

define SLOTUP_INSTALL_DATA_SYSV
	$(INSTALL) -D -m 0755 $(@D)/board/common/S01slotup-data \
		$(TARGET_DIR)/etc/init.d/S01slotup-data
endef

define SLOTUP_INSTALL_DATA_OPENRC
	$(INSTALL) -D -m 0755 $(@D)/board/common/slotup-data.openrc \
		$(TARGET_DIR)/etc/init.d/slotup-data
	mkdir -p $(TARGET_DIR)/etc/runlevels/boot
	ln -sf /etc/init.d/slotup-data $(TARGET_DIR)/etc/runlevels/boot/slotup-data
endef

define SLOTUP_INSTALL_DATA_SYSTEMD
	$(INSTALL) -D -m 0644 $(@D)/board/common/slotup-data.service \
		$(TARGET_DIR)/usr/lib/systemd/system/slotup-data.service
endef
endif

define SLOTUP_INSTALL_INIT_SYSV
	$(SLOTUP_INSTALL_DATA_SYSV)
	$(INSTALL) -D -m 0755 $(SLOTUP_PKGDIR)/S90slotup \
		$(TARGET_DIR)/etc/init.d/S90slotup
	$(INSTALL) -D -m 0755 $(@D)/board/common/S00slotup-guard \
		$(TARGET_DIR)/etc/init.d/S00slotup-guard
endef

define SLOTUP_INSTALL_INIT_OPENRC
	$(SLOTUP_INSTALL_DATA_OPENRC)
	$(INSTALL) -D -m 0755 $(@D)/board/common/slotup.openrc \
		$(TARGET_DIR)/etc/init.d/slotup
	$(INSTALL) -D -m 0755 $(@D)/board/common/slotup-guard.openrc \
		$(TARGET_DIR)/etc/init.d/slotup-guard
	mkdir -p $(TARGET_DIR)/etc/runlevels/default $(TARGET_DIR)/etc/runlevels/sysinit
	ln -sf /etc/init.d/slotup-guard $(TARGET_DIR)/etc/runlevels/sysinit/slotup-guard
	ln -sf /etc/init.d/slotup $(TARGET_DIR)/etc/runlevels/default/slotup
endef

define SLOTUP_INSTALL_INIT_SYSTEMD
	$(SLOTUP_INSTALL_DATA_SYSTEMD)
	$(INSTALL) -D -m 0644 $(@D)/board/common/slotup.service \
		$(TARGET_DIR)/usr/lib/systemd/system/slotup.service
endef

$(eval $(cargo-package))

# legal-info needs NOTICES-crates, which the configure step writes after it fetches the crates.
slotup-legal-info: slotup-configure
