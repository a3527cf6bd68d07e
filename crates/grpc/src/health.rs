//! Standard health checks.

use std::future::ready;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use russet_service::Service;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::inference::SERVICE_NAME;

pub struct Health(pub Service);

impl Health {
    /// The empty name stands for the whole server.
    fn status(&self, call: &Request<HealthCheckRequest>) -> ServingStatus {
        match call.get_ref().service.as_str() {
            "" | SERVICE_NAME if self.0.health().is_ok() => ServingStatus::Serving,
            "" | SERVICE_NAME => ServingStatus::NotServing,
            _ => ServingStatus::ServiceUnknown,
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, call: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        match self.status(&call) {
            ServingStatus::ServiceUnknown => Err(Status::not_found(format!("the only service is {SERVICE_NAME}"))),
            status => Ok(Response::new(report(status))),
        }
    }

    /// A server never becomes healthy again, so the stream ends there and holds up no shutdown.
    async fn watch(&self, call: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let (service, first) = (self.0.clone(), self.status(&call));
        let last = async move {
            service.unhealthy().await;
            (first == ServingStatus::Serving).then_some(ServingStatus::NotServing)
        };
        let statuses = stream::iter([first]).chain(last.into_stream().filter_map(ready));
        Ok(Response::new(statuses.map(report).map(Ok).boxed()))
    }
}

fn report(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}
