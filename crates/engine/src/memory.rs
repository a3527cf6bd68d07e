//! How much memory the machine and the device have.

use russet_kernels::Profile;
use sysinfo::System;

/// All the memory that the machine, or its container, has. What other programs use does not count against it, since
/// the system may page or compress that.
pub fn host_memory_bytes() -> usize {
    let system = measure();
    to_usize(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
}

/// The most that weights can take on the empty backend that `profile` describes.
pub(crate) fn bytes_for_weights(profile: &Profile) -> usize {
    host_memory_bytes().min(profile.spare_device_bytes.unwrap_or(usize::MAX))
}

/// What is left beside the weights on the backend that `profile` describes.
pub(crate) fn free_bytes(profile: &Profile) -> usize {
    let system = measure();
    // On macOS, "available" includes the pages that programs are using, so it is only a bound on a device's own figure.
    let free = match profile.spare_device_bytes {
        Some(spare) => spare.min(to_usize(system.available_memory())),
        None => to_usize(system.total_memory().saturating_sub(system.used_memory())),
    };
    // A cgroup's own figure for free memory counts cached files as used.
    system.cgroup_limits().map_or(free, |limits| free.min(to_usize(limits.total_memory.saturating_sub(limits.rss))))
}

fn measure() -> System {
    let mut system = System::new();
    system.refresh_memory();
    system
}

fn to_usize(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}
