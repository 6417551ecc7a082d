//! Keeping the binary small.

/// For a `BTreeMap` or a `BTreeSet`, whose `collect` links a sort of 7 KiB for each type.
pub fn collect<C: Default + Extend<T>, T>(items: impl IntoIterator<Item = T>) -> C {
    let mut all = C::default();
    all.extend(items);
    all
}
