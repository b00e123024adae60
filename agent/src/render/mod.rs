//! Outputs. Each is a function of a snapshot.

pub mod annotation;
mod branches;
mod breakdowns;
pub mod cgroups;
pub mod csv;
pub mod diff;
pub mod doctor;
pub mod flamegraph;
pub mod folded;
pub mod html;
pub mod json;
pub mod list;
pub mod metrics;
pub mod pgo;
pub mod pprof;
pub mod report;
pub mod stacks;
pub mod table;

use anstyle::Style;

const HEADING: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
