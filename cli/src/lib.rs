//! The walq command line.
