//! A gRPC service and its client, on tonic, with a stream in place of a socket.
//!
//! ```text
//! cargo run --bin grpc
//! cargo run --bin grpc localhost Ada Grace
//! ```
//!
//! The messages and the two stubs are what tonic would generate from a `.proto` file. They are
//! written out so that this builds without protoc. Only `serve` and `ask` know of vipl.

use std::convert::Infallible;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::TokioExecutor;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use vipl::{HttpConnector, Nic, StreamListener};

type Error = Box<dyn std::error::Error + Send + Sync>;

const SERVICE: &str = "greeter";
const METHOD: &str = "/example.Greeter/Greet";

#[derive(prost::Message)]
struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

async fn greet(request: Request<Text>) -> Result<Response<Text>, Status> {
    match request.into_inner().text.as_str() {
        "" => Err(Status::invalid_argument("a name is needed")),
        name => Ok(Response::new(Text { text: format!("hello, {name}") })),
    }
}

async fn server_stub(
    request: hyper::Request<hyper::body::Incoming>,
) -> Result<hyper::Response<tonic::body::Body>, Infallible> {
    Ok(match request.uri().path() {
        METHOD => {
            tonic::server::Grpc::new(ProstCodec::default())
                .unary(tower::service_fn(greet), request)
                .await
        }
        other => Status::unimplemented(other).into_http(),
    })
}

async fn client_stub(channel: Channel, name: Text) -> Result<Text, Error> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await?;
    Ok(client.unary(Request::new(name), METHOD.parse()?, ProstCodec::default()).await?.into_inner())
}

async fn serve(nic: Nic) -> Result<(), Error> {
    let mut listener = StreamListener::bind(&nic, SERVICE)?;
    println!("listening at {}", nic.host());
    loop {
        let stream = listener.accept_async().await?;
        // A generated service goes here inside hyper-util's `TowerToHyperService`.
        let service = hyper::service::service_fn(server_stub);
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    }
}

async fn ask(nic: Nic, host: &str, names: impl Iterator<Item = String>) -> Result<(), Error> {
    // tonic uses the connector again whenever it has lost its connection.
    let connector = HttpConnector::new(&nic, SERVICE, Duration::from_secs(30));
    let endpoint = Endpoint::from_shared(format!("http://{host}"))?;
    let channel = endpoint.connect_with_connector(connector).await?;
    for text in names {
        println!("{}", client_stub(channel.clone(), Text { text }).await?.text);
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let (nic, mut arguments) = (Nic::new()?, std::env::args().skip(1));
    match arguments.next() {
        None => serve(nic).await,
        Some(host) => ask(nic, &host, arguments).await,
    }
}
