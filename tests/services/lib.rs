//! A gRPC service over any stream, and TLS, for the tests and the benchmark. This crate also compiles the
//! page of the manual that needs its dependencies.

use std::convert::Infallible;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

pub mod tls_config;

#[cfg(doctest)]
#[doc = include_str!("../../docs/streams.md")]
mod streams {}

/// What hyper needs of a connection.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Answers each call with its own message, until the client leaves.
pub async fn serve_echo(io: impl Io) -> hyper::Result<()> {
    let echo = async |request: Request<Bytes>| Ok::<_, Status>(Response::new(request.into_inner()));
    let service = hyper::service::service_fn(move |request| async move {
        let mut grpc = tonic::server::Grpc::new(ProstCodec::default());
        Ok::<_, Infallible>(grpc.unary(tower::service_fn(echo), request).await)
    });
    http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(io), service).await
}

/// A channel over this one connection.
pub async fn channel(io: impl Io) -> Result<Channel, tonic::transport::Error> {
    let mut io = Some(TokioIo::new(io));
    let connector = tower::service_fn(move |_| std::future::ready(io.take().ok_or("it has ended")));
    Endpoint::from_static("http://echo").connect_with_connector(connector).await
}

/// Calls the service of [`serve_echo`].
pub async fn echo(channel: Channel, message: Bytes) -> Result<Bytes, Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
    let path = hyper::http::uri::PathAndQuery::from_static("/test.Echo/Echo");
    Ok(client.unary(Request::new(message), path, ProstCodec::default()).await?.into_inner())
}
