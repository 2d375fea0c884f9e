//! Figures for people, to three significant digits.

/// `value` in the largest of `units`, each a thousand times the last, that leaves it at 1 or more.
fn scaled(mut value: f64, mut units: &[&str]) -> String {
    while value >= 999.5 && units.len() > 1 {
        (value, units) = (value / 1000.0, &units[1..]);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    let rounded: f64 = format!("{value:.decimals$}").parse().unwrap_or(value);
    format!("{rounded} {}", units[0])
}

pub fn time(nanoseconds: f64) -> String {
    scaled(nanoseconds, &["ns", "µs", "ms", "s"])
}

pub fn rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s", "G/s"]).replace(" /", "/")
}

/// For naming a case.
pub fn exact_rate(per_second: u64) -> String {
    let short = rate(per_second as f64);
    let last_digit = 10u64.pow(per_second.max(100).ilog10() - 2);
    if per_second.is_multiple_of(last_digit) { short } else { format!("{per_second}/s") }
}

pub fn bandwidth(gigabytes_per_second: f64) -> String {
    scaled(gigabytes_per_second * 1e6, &["kB/s", "MB/s", "GB/s"])
}

/// Exact, as it names a case.
pub fn size(bytes: f64) -> String {
    let whole = [("MiB", 1_048_576.0), ("KiB", 1024.0)].into_iter().find(|(_, unit)| bytes % unit == 0.0);
    let (name, unit) = whole.unwrap_or(("B", 1.0));
    format!("{} {name}", bytes / unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        let times = [612.0, 999.7, 1854.0, 21_960.0, 1e8, 4e12].map(time);
        assert_eq!(times, ["612 ns", "1 µs", "1.85 µs", "22 µs", "100 ms", "4000 s"]);
        assert_eq!([rate(50.0), rate(2.5e6), size(4096.0), size(1000.0)], ["50/s", "2.5 M/s", "4 KiB", "1000 B"]);
        assert_eq!([7, 999, 1250, 1251, 30_000_000].map(exact_rate), ["7/s", "999/s", "1.25 k/s", "1251/s", "30 M/s"]);
    }
}
