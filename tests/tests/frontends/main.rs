//! HTTP and gRPC, as clients on a loopback port see them.

mod agents;
mod drafts;
mod errors;
mod faults;
mod grpc;
mod images;
mod lifetime;
mod logprobs;
mod offloading;
mod openai;
mod properties;
mod questions;
mod readers;
mod routes;
mod server;
mod sglang;
