//! How much memory the machine and the process's control groups can give.
//!
//! The kernel does not refuse locked memory that it cannot spare: it kills a process instead.

use std::fs::{DirEntry, read_dir, read_to_string};
use std::path::{Path, PathBuf};

use super::host::physical_memory;
use crate::units::{KIB, MIB};

/// What is left to everything else: this much, or the whole over [`WHOLE_PER_RESERVE`] if more.
const LEAST_RESERVE: u64 = 256 * MIB;
const WHOLE_PER_RESERVE: u64 = 32;

/// The machine's memory, or a control group's limit if that is less.
pub fn total() -> u64 {
    groups(Path::new("/")).iter().map(|group| group.limit).fold(physical_memory(), u64::min)
}

/// How much more may be locked, beside `held` bytes that the driver has locked for this process.
pub fn room(held: u64) -> u64 {
    room_under(Path::new("/"), held)
}

fn room_under(root: &Path, held: u64) -> u64 {
    let spare =
        |free: u64, whole: u64| free.saturating_sub(LEAST_RESERVE.max(whole / WHOLE_PER_RESERVE));
    let machine = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let of_devices = nodes_without_cpus(root);
    let [free, whole] = [["MemAvailable:", "MemFree:"], ["MemTotal:"; 2]].map(|[all, of_node]| {
        let theirs: u64 = of_devices.iter().map(|node| field(node, of_node)).sum();
        field(&machine, all).saturating_sub(theirs) * KIB
    });
    let in_groups = groups(root).into_iter().map(|group| {
        // Not every driver charges its pages to the group.
        let used = group.unreclaimable.max(group.anonymous + held);
        spare(group.limit.saturating_sub(used), group.limit)
    });
    in_groups.fold(spare(free, whole), u64::min)
}

/// Their `meminfo`. Grace Hopper counts the GPU's own memory as such a node of the machine.
fn nodes_without_cpus(root: &Path) -> Vec<String> {
    let nodes = read_dir(root.join("sys/devices/system/node")).into_iter().flatten().flatten();
    let text = |node: &DirEntry, name| read_to_string(node.path().join(name)).ok();
    let has_no_cpu =
        |node: &DirEntry| text(node, "cpulist").is_some_and(|cpus| cpus.trim().is_empty());
    nodes.filter(has_no_cpu).filter_map(|node| text(&node, "meminfo")).collect()
}

/// The number after `name` in lines of names and numbers, or zero.
fn field(lines: &str, name: &str) -> u64 {
    let mut words = lines.split_whitespace().skip_while(|&word| word != name);
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// A control group that has a limit.
struct Group {
    limit: u64,
    /// All that it uses, but for cached files.
    unreclaimable: u64,
    anonymous: u64,
}

/// The names of files, and of fields in `memory.stat`, in one version of control groups.
struct Layout {
    mount: &'static str,
    /// Past a soft limit the kernel throttles the group for as long as the memory stays locked.
    limits: &'static [&'static str],
    usage: &'static str,
    cached: [&'static str; 2],
    anonymous: [&'static str; 2],
}

const VERSION_1: Layout = Layout {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
    anonymous: ["total_rss", "total_shmem"],
};

const VERSION_2: Layout = Layout {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached: ["active_file", "inactive_file"],
    anonymous: ["anon", "shmem"],
};

/// The process's groups and all above them. In a container, the mount itself is its group.
fn groups(root: &Path) -> Vec<Group> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut groups = Vec::new();
    for line in memberships.lines() {
        let (layout, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (&VERSION_2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (&VERSION_1, path),
            _ => continue,
        };
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        groups.extend(folders.filter_map(|path| layout.read(root.join(layout.mount).join(path))));
    }
    groups
}

impl Layout {
    fn read(&self, folder: PathBuf) -> Option<Group> {
        let text = |name| read_to_string(folder.join(name)).unwrap_or_default();
        let number = |name| text(name).trim().parse::<u64>().ok();
        let (limit, stat) =
            (self.limits.iter().filter_map(|&name| number(name)).min()?, text("memory.stat"));
        let sum = |names: [&str; 2]| names.iter().map(|name| field(&stat, name)).sum();
        let unreclaimable = number(self.usage)?.saturating_sub(sum(self.cached));
        Some(Group { limit, unreclaimable, anonymous: sum(self.anonymous) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    /// The room on a machine of 64 GiB with 40 available, which also has these files.
    fn room_with(held: u64, files: &[(&str, String)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let machine = format!("MemTotal: {} kB\nMemAvailable: {} kB\n", 64 << 20, 40 << 20);
        for (name, text) in [("proc/meminfo", machine)].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        room_under(root.path(), held)
    }

    #[test]
    fn the_machine_keeps_a_reserve() {
        assert_eq!(room_with(0, &[]), 38 * GIB);
    }

    #[test]
    fn the_memory_of_a_gpu_is_not_the_hosts() {
        let node =
            |gib: u64| format!("Node 1 MemTotal: {0} kB\nNode 1 MemFree: {0} kB\n", gib << 20);
        let files = [
            ("sys/devices/system/node/node0/cpulist", "0-71\n".to_owned()),
            ("sys/devices/system/node/node0/meminfo", node(8)),
            ("sys/devices/system/node/node1/cpulist", "\n".to_owned()),
            ("sys/devices/system/node/node1/meminfo", node(32)),
        ];
        assert_eq!(room_with(0, &files), 7 * GIB);
    }

    #[test]
    fn a_soft_limit_counts() {
        let files = [
            ("proc/self/cgroup", "0::/\n".to_owned()),
            ("sys/fs/cgroup/memory.max", "max\n".to_owned()),
            ("sys/fs/cgroup/memory.high", format!("{}\n", 4 * GIB)),
            ("sys/fs/cgroup/memory.current", format!("{GIB}\n")),
        ];
        assert_eq!(room_with(0, &files), 3 * GIB - LEAST_RESERVE);
    }

    #[test]
    fn the_tightest_group_counts_and_cached_files_and_charged_pages_do_not_count_twice() {
        let stat = format!("anon {}\ninactive_file {}\n", 2 * GIB, 3 * GIB);
        let files = [
            ("proc/self/cgroup", "0::/job/step\n".to_owned()),
            ("sys/fs/cgroup/job/step/memory.max", "max\n".to_owned()),
            ("sys/fs/cgroup/job/memory.max", format!("{}\n", 8 * GIB)),
            ("sys/fs/cgroup/job/memory.current", format!("{}\n", 6 * GIB)),
            ("sys/fs/cgroup/job/memory.stat", stat),
        ];
        let rooms = [0, GIB, 4 * GIB, 9 * GIB].map(|held| room_with(held, &files));
        let [five, two] = [5, 2].map(|count| count * GIB - LEAST_RESERVE);
        assert_eq!(rooms, [five, five, two, 0]);
    }

    #[test]
    fn a_container_of_the_first_version_sees_its_group_at_the_mount() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n0::/\n".to_owned()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", format!("{}\n", 4 * GIB)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", format!("{GIB}\n")),
        ];
        assert_eq!(room_with(0, &files), 3 * GIB - LEAST_RESERVE);
    }
}
