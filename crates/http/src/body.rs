//! A request's body, from its arrival to its admission.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::Request as HttpRequest;
use axum::http::header::CONTENT_LENGTH;
use futures_util::StreamExt;
use russet_service::{Claim, Field, Generation, Request, Service};

use crate::error::Result;
use crate::object::{Fields, Object};

const DISCARD_TIME: Duration = Duration::from_secs(10);

/// A body with the fields `T`, whatever its `Content-Type` says: `curl -d` calls JSON a form.
pub struct Body<T> {
    bytes: Vec<u8>,
    claim: Claim,
    fields: PhantomData<fn() -> T>,
}

/// What a request says about its reply.
pub trait Format: Send + 'static {
    /// The name under which the client sent a field, where that is not the usual one.
    fn spell(&self, field: Field) -> Option<&'static str>;
}

impl<T: Fields + 'static> Body<T> {
    pub async fn receive(service: &Service, request: HttpRequest) -> Result<Self> {
        let declared = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let (mut claim, mut chunks) = (service.claim(), request.into_body().into_data_stream());
        let bytes = claim.receive(declared, &mut chunks).await.inspect_err(|_| discard(chunks))?;
        Ok(Self { bytes, claim, fields: PhantomData })
    }

    /// Hands the fields to `translate`. The claim stands for the memory of its result.
    pub async fn read<R: Send + 'static>(
        self,
        translate: impl FnOnce(T, &Object) -> Result<R> + Send + 'static,
    ) -> Result<(R, Claim)> {
        let parse = move |claim, bytes: Vec<u8>| {
            let claim = RefCell::new(claim);
            let object = Object::body(&bytes, &claim)?;
            let translated = translate(T::read(&object)?, &object)?;
            Ok((translated, claim.into_inner()))
        };
        self.claim.parse(self.bytes, parse).await
    }

    /// Admits the request that `translate` makes of the fields.
    pub async fn generate<F: Format>(
        self,
        service: &Service,
        translate: impl FnOnce(T, &Object) -> Result<(Request, F)> + Send + 'static,
    ) -> Result<(Generation, F)> {
        let ((request, format), _claim) = self.read(translate).await?;
        let admitted = service.generate(request).await;
        Ok((admitted.map_err(|error| error.respelled(|field| format.spell(field)))?, format))
    }
}

/// Many clients read no reply until they have sent everything, so the rest of a refused body is read for a while.
pub fn discard(rest: BodyDataStream) {
    let drain = rest.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, drain));
}
