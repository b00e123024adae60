//! Prometheus's text format, version 0.0.4.
//!
//! The client library writes only OpenMetrics, whose counters `promtool check metrics` finds fault
//! with, and only a whole page at once, which each slow client would keep in memory.

use std::fmt::{Display, Write};

use crate::snapshot::Cgroup;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The series of one name. It is a counter if the name ends with `_total`, and else a gauge.
#[derive(Clone, Copy)]
pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
}

/// Labels as they stand between braces. An empty one is left out, which means the same.
pub fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = pairs.iter().filter(|(_, value)| !value.is_empty());
    Vec::from_iter(pairs.map(|(name, value)| format!("{name}=\"{}\"", escape(value)))).join(",")
}

pub fn cgroup_labels(Cgroup { path, pod, .. }: &Cgroup) -> String {
    let [namespace, name, container] =
        pod.as_ref().map_or([""; 3], |pod| [&pod.namespace, &pod.name, &pod.container]);
    labels(&[("cgroup", path), ("namespace", namespace), ("pod", name), ("container", container)])
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Family {
    pub fn write_heading(self, out: &mut String) {
        let Self { name, help } = self;
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    /// Each of `labels` is one or more that [`labels`] made.
    pub fn write_series(self, out: &mut String, labels: &[&str], value: impl Display) {
        out.push_str(self.name);
        for (index, labels) in labels.iter().enumerate() {
            out.extend([if index == 0 { "{" } else { "," }, labels]);
        }
        let _ = writeln!(out, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }

    /// A family with one series and no labels, or nothing if its value is not known.
    pub fn write_one(self, out: &mut String, value: Option<impl Display>) {
        if let Some(value) = value {
            self.write_heading(out);
            self.write_series(out, &[], value);
        }
    }

    pub fn write_all(
        self,
        out: &mut String,
        series: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        self.write_heading(out);
        series.into_iter().for_each(|(labels, value)| self.write_series(out, &[&labels], value));
    }
}
