//! Cgroup identity: which hierarchy, which subtrees, and what each id is called.

pub mod hierarchy;
pub mod memory;
pub mod pods;
pub mod selection;
pub mod temporary;
pub mod tree;

/// The path of a child. Paths start with `/`, at the hierarchy's root.
pub fn join(parent: &str, name: &str) -> String {
    format!("{}/{name}", parent.trim_end_matches('/'))
}

/// Whether `path` is `top` or below it.
pub fn is_within(path: &str, top: &str) -> bool {
    top == "/"
        || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `None` for the root.
pub fn parent(path: &str) -> Option<&str> {
    let (parent, name) = path.rsplit_once('/')?;
    (!name.is_empty()).then_some(if parent.is_empty() { "/" } else { parent })
}
