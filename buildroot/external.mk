include $(sort $(wildcard $(BR2_EXTERNAL_SLOTUP_PATH)/package/*/*.mk))
