//! A client, and shorthands for its prompts.

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint, Error};
use tonic::{Request, Status};

use crate::proto::inference_client::InferenceClient;
use crate::proto::prompt::Kind;
use crate::proto::{Chat, Prompt, TokenIds};

/// A connection to a server. Clones share it.
pub type Client = InferenceClient<InterceptedService<Channel, Credentials>>;

/// Connects to an address such as `http://127.0.0.1:8000`.
pub async fn connect(url: impl Into<String>) -> Result<Client, Error> {
    connect_with_key(url, None).await
}

/// The same, for a client that sends `api_key` with every call.
pub async fn connect_with_key(url: impl Into<String>, api_key: Option<&str>) -> Result<Client, Error> {
    let channel = Endpoint::from_shared(url.into())?.connect().await?;
    let credentials = Credentials(api_key.map(|key| format!("Bearer {}", key.trim())));
    // The logprobs of a long prompt outgrow tonic's default of 4 MB.
    Ok(InferenceClient::with_interceptor(channel, credentials).max_decoding_message_size(usize::MAX))
}

/// The API key of a [`Client`], if it has one.
#[derive(Clone)]
pub struct Credentials(Option<String>);

impl Interceptor for Credentials {
    fn call(&mut self, mut call: Request<()>) -> Result<Request<()>, Status> {
        if let Some(authorization) = &self.0 {
            let unfit = |_| Status::unauthenticated("an API key must be one line of ASCII");
            let mut value: AsciiMetadataValue = authorization.parse().map_err(unfit)?;
            value.set_sensitive(true);
            call.metadata_mut().insert("authorization", value);
        }
        Ok(call)
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self { kind: Some(Kind::Text(text)), images: Vec::new() }
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { kind: Some(Kind::Tokens(TokenIds { ids })), images: Vec::new() }
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self { kind: Some(Kind::Chat(chat)), images: Vec::new() }
    }
}
