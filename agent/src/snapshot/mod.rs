//! The result of a trace. Every report is a function of a [`Snapshot`].

mod branch;
pub mod builder;
mod count;
pub mod file;
mod limits;
pub mod merge;
mod model;
pub mod perf_data;
mod stack;
mod validate;

pub use branch::*;
pub use model::*;
pub use stack::*;
