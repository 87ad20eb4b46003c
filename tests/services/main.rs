//! Streams under tokio, with hyper, tonic and rustls over them, between real processes.

mod grpc;
mod http;
mod runtime;
mod tls;
mod web;

use vipl::{Stream, StreamListener};
use vipl_tests::safe::{address, nic};
use vipl_tests::{PATIENCE, Peer, two};

fn main() -> std::process::ExitCode {
    let modules = [runtime::cases(), http::cases(), grpc::cases(), tls::cases(), web::cases()];
    vipl_tests::run(modules.into_iter().flatten().collect())
}

/// Two processes with a stream between them. The server's runtime has one thread, and the client's two.
fn streams(server: impl AsyncFnOnce(&Peer, Stream), client: impl AsyncFnOnce(&Peer, Stream)) {
    use tokio::runtime::Builder;
    two(
        |peer| {
            let nic = nic();
            let mut listener = StreamListener::bind(&nic, "test").unwrap();
            peer.tell_host(nic.host());
            let runtime = Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { server(peer, listener.accept_async().await.unwrap()).await });
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let runtime =
                Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
            runtime.block_on(async {
                client(peer, Stream::connect_async(&nic, &address, PATIENCE).await.unwrap()).await
            });
        },
    );
}
