//! axum, and hyper's pooling client, with no wrapper between them and a stream.

use std::error::Error;

use axum::Router;
use axum::extract::{ConnectInfo, DefaultBodyLimit};
use axum::routing::{get, post};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use vipl::{Address, ErrorKind, HttpConnector, Nic, StreamListener};
use vipl_tests::safe::{address, nic};
use vipl_tests::{PATIENCE, Peer, pattern, suite, two};

suite! {
    [
        requests_of_any_size_share_a_pool_of_connections,
        the_client_reconnects_to_a_server_that_has_restarted,
        a_connection_that_fails_says_why,
    ]
}

type WebClient = Client<HttpConnector, Full<Bytes>>;

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// Serves until a client asks for `/stop`.
fn serve(peer: &Peer) {
    static STOP: Notify = Notify::const_new();
    let app = Router::new()
        .route("/echo", post(async |body: Bytes| body))
        .route("/who", get(async |ConnectInfo(from): ConnectInfo<Address>| from.to_string()))
        .route("/stop", get(async || STOP.notify_one()))
        .layer(DefaultBodyLimit::disable())
        .into_make_service_with_connect_info::<Address>();
    let listener = StreamListener::bind(&nic(), "test").unwrap();
    peer.tell_host(listener.local_addr().host());
    let serving = axum::serve(listener, app).with_graceful_shutdown(STOP.notified());
    runtime().block_on(serving.into_future()).unwrap();
}

fn client_on(nic: &Nic) -> WebClient {
    Client::builder(TokioExecutor::new()).build(HttpConnector::new(nic, "test", PATIENCE))
}

/// A `POST` if there is a body, and otherwise a `GET`.
async fn ask(client: &WebClient, uri: &str, body: Option<Vec<u8>>) -> Result<Bytes, legacy::Error> {
    let request = if body.is_some() { Request::post(uri) } else { Request::get(uri) };
    let response = client.request(request.body(body.unwrap_or_default().into()).unwrap()).await?;
    assert_eq!(response.status(), 200);
    Ok(response.into_body().collect().await.unwrap().to_bytes())
}

fn requests_of_any_size_share_a_pool_of_connections() {
    two(serve, |peer| {
        let (nic, host) = (nic(), address(peer).host());
        let client = client_on(&nic);
        runtime().block_on(async {
            let mut tasks = JoinSet::new();
            for task in 0..4 {
                let (client, uri) = (client.clone(), format!("http://{host}/echo"));
                tasks.spawn(async move {
                    for size in [0, 1, 65_536, 3 << 20].into_iter().chain([100; 100]) {
                        let answer = ask(&client, &uri, Some(pattern(task, size))).await.unwrap();
                        assert!(answer == pattern(task, size));
                    }
                });
            }
            tasks.join_all().await;
            let who = ask(&client, &format!("http://user:word@{host}/who"), None).await.unwrap();
            assert_eq!(who, format!("{}/", nic.host()));
            ask(&client, &format!("http://{host}/stop"), None).await.unwrap();
        });
    });
}

fn the_client_reconnects_to_a_server_that_has_restarted() {
    two(
        |peer| {
            serve(peer);
            serve(peer);
        },
        |peer| {
            let (client, runtime) = (client_on(&nic()), runtime());
            for _ in 0..2 {
                let host = address(peer).host();
                runtime.block_on(ask(&client, &format!("http://{host}/who"), None)).unwrap();
                runtime.block_on(ask(&client, &format!("http://{host}/stop"), None)).unwrap();
            }
        },
    );
}

fn a_connection_that_fails_says_why() {
    let (nic, runtime) = (nic(), runtime());
    let (client, host) = (client_on(&nic), nic.host());
    for (uri, kind) in [
        (format!("http://{host}/"), ErrorKind::NoMatch),
        (format!("https://{host}/"), ErrorKind::InvalidParameter),
        (format!("http://{}:0/", host.ip()), ErrorKind::NameService),
    ] {
        let error = runtime.block_on(ask(&client, &uri, None)).unwrap_err();
        let cause = error.source().unwrap().downcast_ref::<vipl::Error>().unwrap();
        assert_eq!(cause.kind(), kind, "{uri}: {cause}");
    }
}
