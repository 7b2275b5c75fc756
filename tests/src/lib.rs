//! Whole-system tests of walq, and the reference model.
