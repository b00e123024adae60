//! The table of cgroups that the interactive views show.
