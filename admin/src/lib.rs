//! Operator requests, the local socket and metrics for a walq store.
