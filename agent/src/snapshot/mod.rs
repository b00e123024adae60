//! The result of a trace. Every report is a function of a [`Snapshot`].

pub mod builder;
mod count;
pub mod file;
mod model;
mod validate;

pub use model::*;
