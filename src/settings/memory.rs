//! How much memory this process may use.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

/// The machine's memory, or the lowest limit of this process's control groups if that is less.
pub fn available_bytes() -> usize {
    static AVAILABLE: OnceLock<usize> = OnceLock::new();
    *AVAILABLE.get_or_init(|| {
        let machine = rustix::system::sysinfo();
        let machine_bytes = machine.totalram as usize * machine.mem_unit as usize;
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        cgroup_limit(&groups, Path::new("/sys/fs/cgroup")).unwrap_or(usize::MAX).min(machine_bytes)
    })
}

/// `groups` has a line `ID:CONTROLLERS:PATH` for each hierarchy. A limit on any ancestor holds too.
fn cgroup_limit(groups: &str, mount: &Path) -> Option<usize> {
    let files = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, names): (_, &[&str]) = match controllers {
            "" => ("", &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => ("memory", &["memory.limit_in_bytes"]),
            _ => return None,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        Some(groups.flat_map(move |group| names.iter().map(move |name| mount.join(hierarchy).join(group).join(name))))
    });
    files.flatten().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_holds() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "5000\n"),
            ("memory.max", "9000\n"),
            ("c/memory.high", "10\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            fs::write(mount.path().join(file), limit).unwrap();
        }
        let limit = |groups| cgroup_limit(groups, mount.path());
        assert_eq!(limit("0::/a/b\n"), Some(5000));
        assert_eq!(limit("0::/\n"), Some(9000));
        assert_eq!(limit("0::/c\n"), Some(10));
        assert_eq!(limit("5:cpu:/c\n4:memory:/not/mounted/here\n"), Some(7000));
        assert_eq!(limit("5:cpu:/c\n"), None);
    }
}
