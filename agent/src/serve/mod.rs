//! The daemon: its loop, its history and its HTTP.
