//! The kernel's counts of where the cores' time went.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The cores' and the processes' ticks are sampled differently, and each is rounded.
const SLACK_TICKS: u64 = 5;

/// Counters that only grow. All but `throttlings` are in clock ticks.
#[derive(Clone, Copy)]
pub struct Usage {
    total: u64,
    busy: u64,
    stolen: u64,
    /// This process's and its descendants'.
    own: u64,
    /// How often a control group that holds this process has used up its quota.
    pub throttlings: u64,
}

impl Usage {
    pub fn now(cores: &BTreeSet<usize>) -> Usage {
        let [total, busy, stolen] = core_ticks(&read("/proc/stat"), cores);
        let groups = cpu_groups(&read("/proc/self/cgroup"));
        let throttlings = groups.iter().filter_map(|group| throttlings(&read(group.join("cpu.stat")))).sum();
        Usage { total, busy, stolen, own: family_ticks(std::process::id().into()), throttlings }
    }

    pub fn since(self, earlier: Usage) -> Usage {
        Usage {
            total: self.total.saturating_sub(earlier.total),
            busy: self.busy.saturating_sub(earlier.busy),
            stolen: self.stolen.saturating_sub(earlier.stolen),
            own: self.own.saturating_sub(earlier.own),
            throttlings: self.throttlings.saturating_sub(earlier.throttlings),
        }
    }

    fn percent(&self, ticks: u64) -> f64 {
        100.0 * ticks as f64 / self.total.max(1) as f64
    }

    pub fn steal_percent(&self) -> f64 {
        // A counter can step by one for any amount, however small.
        self.percent(self.stolen.saturating_sub(1))
    }

    pub fn others_percent(&self) -> f64 {
        self.percent(self.busy.saturating_sub(self.own + SLACK_TICKS))
    }
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// The total, busy and stolen ticks of `cores`, from the text of `/proc/stat`.
fn core_ticks(stat: &str, cores: &BTreeSet<usize>) -> [u64; 3] {
    let of_core = |line: &str| {
        let (core, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks = Vec::from_iter(columns.split(' ').take(8).map_while(|column| column.parse::<u64>().ok()));
        let [user, nice, system, .., stolen] = <[u64; 8]>::try_from(&ticks[..]).ok()?;
        cores.contains(&core.parse().ok()?).then_some([ticks.iter().sum(), user + nice + system, stolen])
    };
    stat.lines().filter_map(of_core).fold([0; 3], |sum, core| std::array::from_fn(|index| sum[index] + core[index]))
}

/// The ticks of the process `head` and of its descendants, be they running or reaped.
fn family_ticks(head: u64) -> u64 {
    let process = |entry: fs::DirEntry| {
        let id: u64 = entry.file_name().to_str()?.parse().ok()?;
        let stat = read(entry.path().join("stat"));
        // The name, in brackets, may hold anything. After it come the state, the parent and, later, the four times.
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' ').map(|field| field.parse().unwrap_or(0u64)));
        Some((id, *fields.get(1)?, fields.get(11..15)?.iter().sum::<u64>()))
    };
    let processes = Vec::from_iter(fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process));
    let (mut family, mut size) = (BTreeSet::from([head]), 0);
    while size < family.len() {
        size = family.len();
        family.extend(Vec::from_iter(processes.iter().filter(|each| family.contains(&each.1)).map(|each| each.0)));
    }
    processes.iter().filter(|each| family.contains(&each.0)).map(|each| each.2).sum()
}

/// The folders of the control groups whose quotas apply, in either version, from the text of `/proc/self/cgroup`.
fn cpu_groups(memberships: &str) -> Vec<PathBuf> {
    let lineage = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let root = Path::new("/sys/fs/cgroup").join(controllers);
        let has_cpu = controllers.is_empty() || controllers.split(',').any(|name| name == "cpu");
        has_cpu.then(|| Vec::from_iter(Path::new(group).ancestors().map(|group| root.join(group))))
    };
    memberships.lines().filter_map(lineage).flatten().collect()
}

fn throttlings(stat: &str) -> Option<u64> {
    stat.lines().find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cores_in_use_count() {
        let stat = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu0 1 0 1 1 0 0 0 50 0 0\ncpu1 10 0 5 80 0 0 0 5 7 0\nintr 1 2\n";
        assert_eq!(core_ticks(stat, &[1].into()), [100, 15, 5]);
    }

    #[test]
    fn a_quota_may_be_on_any_group_above_in_either_version() {
        let folders =
            ["cpu,cpuacct/a", "cpu,cpuacct", "b/c", "b", ""].map(|name| Path::new("/sys/fs/cgroup").join(name));
        assert_eq!(cpu_groups("3:cpuset:/x\n1:cpu,cpuacct:/a\n0::/b/c\n"), folders);
    }
}
