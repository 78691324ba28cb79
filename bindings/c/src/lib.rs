//! The C interface. It converts arguments and results, and contains no numerical logic.
//!
//! All functions share one pointer contract: a pointer is either null or valid for its documented length for the
//! duration of the call, and no output overlaps another argument. A device pointer stays valid until the call's kernels
//! have finished.
#![allow(non_camel_case_types, reason = "these are the names in C")]
#![allow(clippy::missing_safety_doc, reason = "all have the contract above")]

mod conditional;
mod context;
mod data;
mod dense;
mod loss;
mod regularised;
mod signs;
mod sinkhorn;
mod status;
