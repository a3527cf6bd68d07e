//! Reading a call's message.
//!
//! tonic's generated server would hold any number of messages, and decode them on the thread that all streams share.
//! So the methods are plain routes, which read within the service's limits as HTTP's do.

use std::marker::PhantomData;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use prost::{Message, Name};
use russet_service::{Claim, Error, Service};

use crate::failure::{Failure, Result};
use crate::{census, deadline};

/// A call whose `M` has arrived, and is not yet decoded.
pub struct Call<M> {
    /// The time that the client allows.
    pub timeout: Option<Duration>,
    body: Vec<u8>,
    claim: Claim,
    message: PhantomData<M>,
}

impl<M> FromRequest<Service> for Call<M> {
    type Rejection = Failure;

    async fn from_request(request: Request, service: &Service) -> Result<Self> {
        let (timeout, mut claim) = (deadline::timeout(request.headers())?, service.claim());
        let body = claim.receive(None, request.into_body().into_data_stream()).await?;
        Ok(Self { timeout, body, claim, message: PhantomData })
    }
}

impl<M: Message + Name + Default> Call<M> {
    /// Hands the message to `translate`. The claim is to be kept until the result is admitted.
    pub async fn read<T: Send + 'static>(
        self,
        translate: impl FnOnce(M) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, Claim)> {
        let parse = move |mut claim, body: Vec<u8>| {
            let bytes = unframe(&body)?;
            census::take(M::NAME, bytes, &mut claim)?;
            let message = M::decode(bytes).map_err(Failure::malformed)?;
            drop(body);
            Ok((translate(message)?, claim))
        };
        self.claim.parse(self.body, parse).await
    }
}

/// A message follows a byte that says whether it is compressed, and its length.
fn unframe(body: &[u8]) -> Result<&[u8]> {
    match body.split_first_chunk::<5>() {
        Some((&[0, ref length @ ..], message)) if u32::from_be_bytes(*length) as usize == message.len() => Ok(message),
        Some(([1, ..], _)) => Err(Failure::compressed()),
        _ => Err(Failure::malformed("a call must hold exactly one whole message")),
    }
}
