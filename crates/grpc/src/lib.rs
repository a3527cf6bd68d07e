//! Russet's gRPC service and client, from `proto/russet/v1/inference.proto`.
//!
//! ```no_run
//! use russet_grpc::proto::GenerateRequest;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let mut client = russet_grpc::connect("http://127.0.0.1:8000").await?;
//! let request = GenerateRequest { prompts: vec!["Once upon a time".into()], params: None };
//! let reply = client.generate(request).await?.into_inner();
//! println!("{:?}", reply.choices[0].output);
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod call;
mod census;
mod client;
mod deadline;
mod failure;
mod health;
mod inference;
mod reply;
mod request;
mod response;

use russet_service::Service;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

pub use client::{Client, Credentials, connect, connect_with_key};
pub use tonic;

/// The messages, and the generated client.
#[allow(missing_docs, reason = "generated")]
pub mod proto {
    tonic::include_proto!("russet.v1");
}

const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
/// A request for health or reflection holds only a name.
const NAME_BYTES: usize = 4 << 10;

/// The routes of the inference, health and reflection services. There is no fallback, so they merge with HTTP's.
pub fn router(service: Service) -> axum::Router {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let compiled = "the descriptors were compiled with this crate";
    Routes::from(inference::routes(service.clone()))
        .add_service(HealthServer::new(health::Health(service)).max_decoding_message_size(NAME_BYTES))
        .add_service(reflection().build_v1().expect(compiled).max_decoding_message_size(NAME_BYTES))
        .add_service(reflection().build_v1alpha().expect(compiled).max_decoding_message_size(NAME_BYTES))
        .into_axum_router()
}
