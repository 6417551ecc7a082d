#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| slotup::properties::fw_env_config(bytes));
