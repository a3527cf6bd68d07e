//! The methods. A client that cancels or leaves drops its future or stream, which cancels the work.

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use futures_util::{FutureExt, TryStreamExt};
use russet_service::{Error, Field, Generation, Service};

use crate::call::Call;
use crate::failure::{Failure, Result};
use crate::{proto, reply, request, response};

pub const SERVICE_NAME: &str = "russet.v1.Inference";

pub fn routes(service: Service) -> Router {
    let methods = Router::new()
        .route("/Generate", post(generate))
        .route("/GenerateStream", post(generate_stream))
        .route("/Score", post(score))
        .route("/Tokenize", post(tokenize))
        .route("/Detokenize", post(detokenize))
        .route("/GetModelInfo", post(get_model_info))
        .route("/{*other}", post(async || Failure::unknown_method()));
    Router::new().nest(&format!("/{SERVICE_NAME}"), methods).with_state(service)
}

async fn admit(service: &Service, call: Call<proto::GenerateRequest>, is_streamed: bool) -> Result<Generation> {
    let (timeout, respell) = (call.timeout, |error: Error| error.respelled(request::spell));
    let translate = move |message: proto::GenerateRequest| {
        if !is_streamed && message.params.as_ref().is_some_and(|params| params.return_progress) {
            return Err(Error::invalid(Field::Other("return_progress"), "needs a stream; call GenerateStream"));
        }
        request::generate(message, timeout).map_err(respell)
    };
    let (request, _claim) = call.read(translate).await?;
    Ok(service.generate(request).await.map_err(respell)?)
}

async fn generate(State(service): State<Service>, call: Call<proto::GenerateRequest>) -> Result<Response> {
    let completion = admit(&service, call, false).await?.complete().await?;
    Ok(reply::one(completion.numbers(), move || response::completion(&service, completion)).await)
}

async fn generate_stream(State(service): State<Service>, call: Call<proto::GenerateRequest>) -> Result<Response> {
    let events = admit(&service, call, true).await?;
    Ok(reply::many(events.err_into().and_then(move |event| {
        let service = service.clone();
        reply::encode(event.numbers(), move || response::event(&service, event)).map(Ok)
    })))
}

async fn score(State(service): State<Service>, call: Call<proto::ScoreRequest>) -> Result<Response> {
    let timeout = call.timeout;
    let (request, claim) = call.read(move |message| request::score(message, timeout)).await?;
    let scoring = service.start_scoring(request).await?;
    drop(claim);
    let scores = scoring.complete().await?;
    Ok(reply::one(scores.scores.iter().map(Vec::len).sum(), || response::scores(scores)).await)
}

async fn tokenize(State(service): State<Service>, call: Call<proto::TokenizeRequest>) -> Result<Response> {
    let translate = |proto::TokenizeRequest { prompt, add_special_tokens }| {
        Ok((request::prompt(Field::Prompt, prompt.unwrap_or_default())?, add_special_tokens))
    };
    let ((prompt, add_special_tokens), _claim) = call.read(translate).await?;
    let tokens = service.tokenize(prompt, add_special_tokens).await?;
    Ok(reply::one(tokens.len(), || proto::TokenizeResponse { tokens }).await)
}

async fn detokenize(State(service): State<Service>, call: Call<proto::DetokenizeRequest>) -> Result<Response> {
    let (message, _claim) = call.read(Ok).await?;
    let tokens = message.tokens.len();
    let text = service.detokenize(message.tokens, message.skip_special_tokens).await?;
    Ok(reply::one(tokens, || proto::DetokenizeResponse { text }).await)
}

async fn get_model_info(State(service): State<Service>, call: Call<proto::GetModelInfoRequest>) -> Result<Response> {
    call.read(Ok).await?;
    Ok(reply::one(0, move || response::model_info(service.info())).await)
}
