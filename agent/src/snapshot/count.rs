//! The arithmetic of counts that shared a counter with others.

use std::ops::AddAssign;

use super::Count;

fn scale(value: u64, to: u64, from: u64) -> u64 {
    (u128::from(value) * u128::from(to) / u128::from(from)).try_into().unwrap_or(u64::MAX)
}

impl Count {
    /// One interval of one cgroup, in which an event counted `raw` while it held a counter.
    pub fn interval(raw: u64, enabled_ns: u64, running_ns: u64) -> Self {
        match running_ns.min(enabled_ns) {
            running_ns if running_ns == enabled_ns => {
                Self { value: raw, enabled_ns, running_ns, blind_ns: 0 }
            }
            0 => Self { value: 0, enabled_ns, running_ns: 0, blind_ns: enabled_ns },
            running_ns => Self {
                value: scale(raw, enabled_ns, running_ns),
                enabled_ns,
                running_ns,
                blind_ns: 0,
            },
        }
    }

    /// The count, with blind intervals taken at the rate of the others. `None` if all were blind.
    pub fn estimate(self) -> Option<u64> {
        match self.enabled_ns.saturating_sub(self.blind_ns) {
            _ if self.blind_ns == 0 => Some(self.value),
            0 => None,
            seen_ns => Some(scale(self.value, self.enabled_ns, seen_ns)),
        }
    }

    /// The count with its estimate made, so that a sum of cgroups equals the sum of their estimates.
    pub fn settled(self) -> Self {
        self.estimate().map_or(self, |value| Self { value, blind_ns: 0, ..self })
    }

    /// The share of the time in which the event held a counter.
    pub fn running(self) -> f64 {
        if self.enabled_ns == 0 { 1.0 } else { self.running_ns as f64 / self.enabled_ns as f64 }
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        self.value = self.value.saturating_add(other.value);
        self.enabled_ns = self.enabled_ns.saturating_add(other.enabled_ns);
        self.running_ns = self.running_ns.saturating_add(other.running_ns);
        self.blind_ns = self.blind_ns.saturating_add(other.blind_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_is_zero_and_never_counted_is_unknown() {
        assert_eq!(Count::interval(0, 0, 0).estimate(), Some(0));
        assert_eq!(Count::interval(0, 100, 0).estimate(), None);
    }

    #[test]
    fn each_interval_is_scaled_by_its_own_share() {
        // A ratio over the whole time would give 1,010 * 200 / 110 = 1,836.
        let mut count = Count::interval(1000, 100, 100);
        count += Count::interval(10, 100, 10);
        assert_eq!((count.estimate(), count.running()), (Some(1100), 0.55));
    }

    #[test]
    fn a_blind_interval_makes_no_spike_and_no_decrease() {
        let mut count = Count::interval(50, 100, 50);
        count += Count::interval(0, 100, 0);
        assert_eq!((count.value, count.estimate()), (100, Some(200)));
        count += Count::interval(50, 100, 50);
        assert_eq!((count.value, count.estimate()), (200, Some(300)));
    }
}
