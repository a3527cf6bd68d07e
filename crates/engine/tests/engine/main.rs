//! The engine on a fake backend, pipelined and not.

mod failures;
mod fake;
mod generating;
mod guiding;
mod limits;
mod readers;
mod rig;
mod scoring;
mod speculating;
