//! hyper.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use vipl_tests::{pattern, suite};

use crate::streams;

suite! {
    [one_connection_carries_requests_of_any_size]
}

/// Answers each request with its body reversed.
pub async fn serve(io: impl AsyncRead + AsyncWrite + Unpin) {
    let service = hyper::service::service_fn(async |request: Request<Incoming>| {
        let body = request.into_body().collect().await?.to_bytes();
        hyper::Result::Ok(Response::new(Full::new(Bytes::from_iter(body.iter().rev().copied()))))
    });
    server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service).await.unwrap();
}

pub async fn ask(io: impl AsyncRead + AsyncWrite + Unpin) {
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(io)).await.unwrap();
    let requests = async move {
        for size in [0, 1, 5000, 3 << 20].into_iter().chain([100; 200]) {
            let request = Request::post("/").body(Full::<Bytes>::from(pattern(1, size))).unwrap();
            sender.ready().await.unwrap();
            let body =
                sender.send_request(request).await.unwrap().into_body().collect().await.unwrap();
            assert!(body.to_bytes().iter().rev().eq(&pattern(1, size)));
        }
    };
    tokio::join!(connection, requests).0.unwrap();
}

fn one_connection_carries_requests_of_any_size() {
    streams(async |_, stream| serve(stream).await, async |_, stream| ask(stream).await);
}
